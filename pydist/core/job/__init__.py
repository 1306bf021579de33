"""The facts of a distributed job, as pure functions of what the shell has read or received.

    setting.py    A process's rank and node, from the variables of torchrun, MPI or SLURM.
    devices.py    Which device and which collective library a process uses.
    messages.py   What ranks tell one another: JSON messages, ballots, and notes of failure.
    sampling.py   Which samples, and which saved random stream, each rank gets.
    metrics.py    The mean of the ranks' metrics.

Nothing here reads the environment or talks to another process. The shell does that and passes in
what it found, so every decision can be tested for any launcher and any failure in one process.

Ranks agree in one way only. Each fills in a `Ballot` with a *vote* on each *topic*, the ballots are
merged until every rank has seen every distinct vote, and each rank then decides from the same data.
A rank that gives up leaves a `FailureNote`, from which `blame` finds the rank that failed first.
"""
