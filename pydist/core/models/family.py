"""Model families: a table that gives each module of an architecture its role in a decoder."""

from typing import Self

from pydantic import model_validator

from pydist.core.errors import PydistError
from pydist.core.models.families.builtin import BUILTIN
from pydist.core.models.families.roles import (
    END_ROLES,
    EXPERT_ROLES,
    LATENT_KV_ROLES,
    LOW_RANK_Q_ROLES,
    SHARED_ROLES,
    Role,
)
from pydist.core.values import EMPTY, Frozen, Map

_ROLE_CHOICES: tuple[list[set[str]], ...] = (
    [{"embedding"}],
    [{"q", "k", "v"}, {"qkv"}, {"latent_q", *LOW_RANK_Q_ROLES, *LATENT_KV_ROLES}],
    [{"gate", "up"}, {"up"}, {"gate_up"}, set()],
    [{"router", *EXPERT_ROLES}, set()],
    [{*SHARED_ROLES}, set()],
)
"""Of all the roles in each row, a family must have exactly one of the sets."""
_OPTIONAL_ROLES = {"q_norm", "k_norm", "router_bias"}


class Family(Frozen):
    """How an architecture names its tensors. Shapes and splits follow from the roles.

    Raises:
        pydantic.ValidationError: The roles do not add up to a decoder.

    Example:
        >>> llama = pydist.Family.builtin("llama")
        >>> biased = llama.model_copy(update={"biases": {"q": True, "k": True, "v": True}})
        >>> biased.modules["lm_head"]
        'head'
    """

    name: str
    modules: Map[Role]
    """Module names as `save_pretrained` writes them, with `{layer}` and `{expert}`, in order.

    `router_bias` is a tensor of its own, and has that tensor's whole name.
    """
    optional: Map[str] = EMPTY
    """Roles that a model has only when the config key given here is true."""
    biases: Map[bool | str] = EMPTY
    """Roles that have a bias: always, or when the config key given here is true."""
    config_keys: Map[str] = EMPTY
    """The config's own spelling of a Llama config key."""
    config_defaults: Map[bool | int] = EMPTY
    """What the config class assumes for a key that is absent."""
    transposed: bool = False
    """Whether the layers' weights are (in, out), as in GPT-2's Conv1D."""
    zero_centered_norms: bool = False
    """Whether a norm's stored weight is its scale less one, as in Gemma."""
    live_names: Map[str] = EMPTY
    """Text in a saved name, and what stands for it in a live transformers module."""
    vllm_ends_everywhere: bool = False
    """Whether vLLM holds the embedding, final norm and head on every pipeline stage."""
    vllm_router_alias: bool = False
    """Whether vLLM's experts module lists the router as its own `gate`."""
    vllm_float32_router: bool = False
    """Whether vLLM holds a router that has a bias in float32, as it does the bias."""
    vllm_gathers_gate_up: bool = False
    """Whether vLLM cuts a stored `gate_up` by plain rows, and not each half of it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_module_names()
        self._check_roles()
        self._check_optional_and_biases()
        return self

    def _check_module_names(self) -> None:
        """A module's name must have a field for its layer and its expert, if it has those."""
        for module, role in self.modules.items():
            if role in END_ROLES:
                wanted, description = (0, 0), "no field"
            elif role in EXPERT_ROLES:
                wanted, description = (1, 1), "{layer} and .{expert}."
            else:
                wanted, description = (1, 0), "{layer} alone"
            if (module.count("{layer}"), module.count(".{expert}.")) != wanted:
                raise PydistError(f"{module} has the role {role}, so its name needs {description}")

    def _check_roles(self) -> None:
        """The roles must add up to a decoder."""
        roles = [role for role in self.modules.values() if role != "norm"]
        if len(set(roles)) < len(roles):
            raise PydistError("only the role 'norm' may be given to more than one module")
        for choices in _ROLE_CHOICES:
            present = set[str]().union(*choices).intersection(roles)
            if present not in choices:
                wanted = " or ".join(str(sorted(choice)) for choice in choices if choice)
                raise PydistError(f"the family {self.name} needs the roles {wanted}")
        if "router" not in roles and {"router_bias", *SHARED_ROLES}.intersection(roles):
            raise PydistError("a router's bias and shared experts need a router and experts")
        if "shared_router" in roles and "shared_up" not in roles:
            raise PydistError("the role shared_router needs shared experts")

    def _check_optional_and_biases(self) -> None:
        roles: set[str] = set(self.modules.values())
        wrong = set(self.optional) - (_OPTIONAL_ROLES & roles)
        if wrong:
            raise PydistError(
                f"optional names {sorted(wrong)}: only q_norm, k_norm and router_bias may be"
            )
        wrong = set(self.biases) - roles.difference(EXPERT_ROLES)
        if wrong:
            raise PydistError(f"biases names {sorted(wrong)}: no module or an expert has that role")

    @staticmethod
    def builtin(model_type: str) -> "Family":
        """pydist's own table for an architecture, to use or to start from.

        Args:
            model_type: As in config.json.

        Raises:
            PydistError: There is no such table. The message lists those that there are.

        Example:
            >>> pydist.Family.builtin("gpt2").transposed
            True
        """
        if model_type not in BUILTIN:
            raise PydistError(
                f"unknown architecture {model_type!r}; pydist knows {', '.join(BUILTIN)}. "
                "Describe it with family=pydist.Family(...), or do without a table: use "
                "read_model, with layout_of for a trainer and trace_layout for an engine"
            )
        return Family(name=model_type, **BUILTIN[model_type])
