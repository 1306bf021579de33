"""Process groups, devices and collective calls: what every feature needs to work across ranks.

This package knows nothing of layouts or plans. It lets the ranks of a group meet, agree, and fail
together. `helpers/` builds on that what training scripts repeat, such as `share` and `loader`.

Terms
-----
- A *group* is what a `group=` argument names: one of torch's process groups, or a `Connection`
  that `connect` has made across separate jobs (groups.py, connection.py).
- A *store* is torch's key-value server, which all the ranks of a group reach (stores.py).
- A *session* is pydist's own set of gloo connections for a group (session.py).
- A *collective call* is one that every rank of a group makes, in the same order (collective.py).
- A *ballot* is one exchange within such a call. Each rank casts *votes*, which are JSON values
  under topics, and afterwards every rank has the votes of all.

How ranks meet
--------------
pydist sends its control messages over its own connections, and never over the user's, so that it
may break them without harming the job. The first collective call on a group opens its session. The
live ranks settle on a part of the store that nobody has used, and compare their versions of the
protocol (meeting.py). gloo then connects them through that part. If the group has a key, each rank
proves to each other that it has it (keys.py).

How ranks agree
---------------
    with collective(group, "save") as call:
        with call.all_or_raise() as ballot:
            ballot.vote("files", list_my_files())    # Local work, which may raise.
        ballot.require_same("files")                 # Every rank now has every vote.

The votes spread as the inner block ends, in log2(size) exchanges. Ranks of one host pass them
through shared memory (mailbox.py), and the others by gloo. Every ballot also carries the call's
name and number, so ranks that are in different calls raise, and do not mistake each other's votes.

How ranks fail together
-----------------------
No rank is left waiting for one that has failed. There are three cases:

1. A rank raises inside `all_or_raise`. Its error becomes a vote. It raises that error, and the
   others raise a `RankError` that quotes it. The connections stay good.
2. A rank raises while its peers wait for its bytes, inside `abort_on_error`. It *gives up*: it
   leaves a note in the store that says why, and closes its connections, which ends their waits.
3. A rank dies or stalls. A peer's wait breaks or times out, and that peer gives up too, with a
   note that says whom it waited for. The failure thus spreads to every rank that is waiting.

In the last two cases, each rank follows the notes back to the root of the failure, and raises a
`RankError` that names that rank. The next call meets again on new connections, so no message of the
failed call can land late. If the rank has died, later calls raise at once.

Two rules follow for code that makes a collective call. Put whatever may raise on only some ranks
inside one of those two blocks. And let only what all ranks have alike, such as votes, decide which
ballot comes next.

The other files: process.py starts the default group; identity.py and devices.py say where this
process stands; segment.py is shared memory; objects.py turns objects into bytes; background.py
runs calls in threads; and timeouts.py has the polling loop.
"""
