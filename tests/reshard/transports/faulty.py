"""Faults enter as transports do: by their entry in the table of routes."""

from pydist.reshard.transports.builtin import TRANSPORTS


def before(step, round_, fault):
    """In this process, have every transport call `fault(transport)` before a step of a round."""
    for route, kind in TRANSPORTS.items():

        def method(self, now, *arguments, kind=kind):
            # Every rank has each direct transport, whether or not any link takes it.
            if now == round_ and (kind.route.is_staged or self.peers):
                fault(self)
            return getattr(kind, step)(self, now, *arguments)

        TRANSPORTS[route] = type(kind.__name__, (kind,), {step: method})
