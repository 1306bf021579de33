"""The training states in other libraries' checkpoints. Importing this registers them.

`tree_state` has the one for any nested mapping, with the help of `entries` and `unflattening`.
`megatron` has Megatron's, whose optimizer lies in another way.
"""

from pydist.checkpoint.readers.chunked_reader import ChunkedReader
from pydist.checkpoint.readers.megatron import MegatronReader
from pydist.checkpoint.state.foreign.megatron import MegatronState
from pydist.checkpoint.state.foreign.tree_state import ForeignState
from pydist.checkpoint.state.saved import state_in

state_in.register(ChunkedReader, ForeignState)
state_in.register(MegatronReader, MegatronState)
