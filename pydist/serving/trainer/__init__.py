"""The trainer's side of serving: `connect_engines`, and the `Engines` that it returns.

`connect.py` makes the ranks agree on the model's layout and on a port for the workers. Each call of
`Engines` (`engines.py`) checks its input, and then has the `Driver` (`driver.py`) run a procedure
of the `Coordinator`. The driver sends commands through the clients that `builtin.py` chooses, moves
the weights, and shares each step's outcome among the ranks. `options.py` has the user's options,
and the times that follow from them. `signals.py` ends the pauses of a trainer that is told to end.

`follower.py` is `pydist follow`: a job that stands in for the trainer, and feeds engines with the
versions that the real trainer publishes.
"""
