"""Slow, obvious versions of the short convolution that a hybrid model has in place of attention.

A request's *state* is the last few inputs of each channel, in a slot of `states`.
"""

import torch


def _convolve(inputs, state, weight, bias):
    """Inputs are (channel, token). The state moves on."""
    width = weight.shape[1]
    history = torch.cat([state[:, : width - 1].to(inputs.dtype), inputs], 1)
    state[:, : width - 1] = history[:, 1 - width :]
    return torch.nn.functional.conv1d(history, weight[:, None], bias, groups=len(weight))


def step(inputs, states, weight, bias, activation, conv_state_indices, *_):
    """One token of each request."""
    assert activation is None
    outputs = [
        _convolve(token[:, None], states[slot], weight, bias)[:, 0]
        for token, slot in zip(inputs, conv_state_indices, strict=True)
    ]
    return torch.stack(outputs)


def prefill(
    inputs,
    weight,
    bias,
    *,
    query_start_loc,
    cache_indices,
    has_initial_state,
    conv_states,
    activation,
):
    """The prompts of several requests, end to end."""
    assert activation is None
    prompts = inputs.tensor_split(query_start_loc[1:-1].tolist(), 1)
    outputs = []
    for prompt, slot, has_state in zip(prompts, cache_indices, has_initial_state, strict=True):
        if not has_state:
            conv_states[slot] = 0
        outputs.append(_convolve(prompt, conv_states[slot], weight, bias))
    return torch.cat(outputs, 1)
