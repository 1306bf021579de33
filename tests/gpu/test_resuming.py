"""A resumed run draws the card's random numbers where the saved one left off."""

import pytest
import torch

import pydist
from pydist.checkpoint.state.entries.generators import seeded_like

pytestmark = pytest.mark.gpu


def test_the_cards_generator_is_saved_without_being_listed(device, tmp_path):
    model = torch.nn.ParameterDict({"w": torch.ones(4, device=device)})
    generator = torch.cuda.default_generators[model["w"].device.index]
    generator.manual_seed(7).set_offset(40)
    pydist.save_state(tmp_path, {"model": model})
    generator.manual_seed(8)
    pydist.load_state(tmp_path, {"model": model})
    assert (generator.initial_seed(), generator.get_offset()) == (7, 40)

    # This is what a rank that the saved run did not have would get.
    generator.set_state(seeded_like(generator.get_state(), 9))
    assert (generator.initial_seed(), generator.get_offset()) == (9, 0)
