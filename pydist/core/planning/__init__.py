"""Works out who sends what, when, and by which route, to turn one layout into another.

Planning knows pieces and bytes, and nothing of architectures, torch or processes. Every rank
reaches the same decisions alone, from the same two layouts, and works out only its own share.

Terms:
    transfer: One strided copy from a source piece to a destination piece.
    series: The same small transfer in many alike tensors, such as one weight of every layer, kept
        as one view with an extra leading dim. Each of those tensors is a *member*.
    leg: Some boxes that travel together. A *hop* takes a leg from one rank to another.
    relay: A receiver that passes a leg on, so that each byte enters a node only once.
    step: The position of a relayed hop in time. A hop comes two steps after the one that feeds it.
    link: Two ranks that exchange data.
    stream: All the transfers that cross a link in one direction and one step, laid end to end.
    round: One pass of pack, send and unpack. A *part* is what one stream moves in one round.
    staging buffer: What a stream passes through. It has two *slots*, which the rounds use in turn.
    route: A way between two ranks, such as NCCL or shared memory.

From layouts to transfers. `plan.py` is the public face of `planner.py`. The planner matches the
two models' tensors (`pairing.py`), hands the layouts' boxes to the native planner, and gets one
rank's legs and hops back (`tables.py`). `flows.py` turns those into views of the rank's local
tensors, and proves that they write every destination element exactly once. The result is a
`RankWork` (`rank_work.py`). For block FP8, `scaling.py` first gives each sender one more local
tensor, for the scales, which are then planned like any other values.

From transfers to rounds. `streams.py` lays the transfers of each link end to end, and `routing.py`
says which routes can serve the link. `schedule.py` finds a number of rounds at which every rank's
buffers fit its staging memory, and lists each round's copies and messages. Legs that travel as
patches are cut by `pages.py` instead. `transforms.py` says in which dtype values travel.

`summary.py` describes a whole plan in numbers, and `report.py` one run of it. `replicas.py` finds
the boxes that several ranks hold, so that a run can check that they agree.
"""
