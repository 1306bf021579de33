"""Small tensor functions that training and scoring scripts keep rewriting."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from pydist.core.errors import PydistError
from pydist.core.values import as_int


class _Tokenizer(Protocol):
    def encode(self, text: str, *, add_special_tokens: bool) -> Sequence[int]: ...


def nanstd(
    tensor: Tensor, dim: int | tuple[int, ...] | None = None, keepdim: bool = False
) -> Tensor:
    """The sample standard deviation of the values that are not NaN; NaN for fewer than two.

    Args:
        tensor: Of any real dtype.
        dim, keepdim: As for `torch.std`.

    Example:
        >>> pydist.nn.nanstd(torch.tensor([1.0, torch.nan, 3.0, 5.0]))
        tensor(2.)
    """
    values = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    present = ~values.isnan()
    values = values.where(present, 0)
    count = present.sum(dim, keepdim=True)
    mean = values.sum(dim, keepdim=True) / count.clamp(min=1)
    sum_of_squares = (values - mean).where(present, 0).square().sum(dim, keepdim=keepdim)
    count = count.reshape(sum_of_squares.shape)
    variance = sum_of_squares / (count - 1).clamp(min=1)
    deviation = variance.where(count > 1, torch.nan).sqrt()
    return deviation.to(tensor.dtype) if tensor.is_floating_point() else deviation


def get_last_valid_indices(mask: Tensor) -> Tensor:
    """Each row's last position that is not padding, whichever side is padded; else -1.

    Args:
        mask: Zero for padding. Its last dim is the sequence.

    Raises:
        PydistError: The mask is a scalar.

    Example:
        >>> pydist.nn.get_last_valid_indices(torch.tensor([[1, 1, 0], [0, 1, 1], [0, 0, 0]]))
        tensor([ 1,  2, -1])
    """
    if mask.ndim == 0:
        raise PydistError("the mask needs a sequence dim, but it is a scalar")
    if mask.shape[-1] == 0:
        return mask.new_full(mask.shape[:-1], -1, dtype=torch.int64)
    positions = torch.arange(mask.shape[-1], device=mask.device)
    return positions.where(mask != 0, -1).amax(dim=-1)


def reranker_logits(
    lm_head_weight: Tensor, hidden_states: Tensor, *, positive_id: int, negative_id: int
) -> Tensor:
    """The positive token's logit less the negative's, with shape (..., 1), from just those rows.

    Args:
        lm_head_weight: With shape (vocabulary, hidden).
        hidden_states: With shape (..., hidden).
        positive_id, negative_id: As `reranker_token_ids` gives them.

    Raises:
        PydistError: An id is outside the vocabulary.

    Example:
        >>> hidden = torch.tensor([5.0, 1.0, 2.0])
        >>> pydist.nn.reranker_logits(torch.eye(3), hidden, positive_id=0, negative_id=2)
        tensor([3.])
    """
    for name, token in (("positive_id", positive_id), ("negative_id", negative_id)):
        if as_int(token, name, least=0) >= len(lm_head_weight):
            raise PydistError(f"{name}={token} is outside the vocabulary of {len(lm_head_weight)}")
    rows = torch.stack([lm_head_weight[positive_id], lm_head_weight[negative_id]])
    logits = torch.nn.functional.linear(hidden_states, rows)
    return logits[..., :1] - logits[..., 1:]


def reranker_token_ids(
    tokenizer: _Tokenizer, positive: str = "yes", negative: str = "no"
) -> tuple[int, int]:
    """The ids of the two words by which a reranker answers.

    Args:
        tokenizer: A transformers tokenizer.
        positive, negative: The words.

    Raises:
        PydistError: A word is not one known token, or both are the same.

    Example:
        >>> yes, no = pydist.nn.reranker_token_ids(tokenizer)  # doctest: +SKIP
    """
    ids = []
    for word in (positive, negative):
        tokens = list(tokenizer.encode(word, add_special_tokens=False))
        if len(tokens) != 1 or tokens[0] == getattr(tokenizer, "unk_token_id", None):
            raise PydistError(f"{word!r} is not one known token: the tokenizer gives {tokens}")
        ids += tokens
    if ids[0] == ids[1]:
        raise PydistError(f"{positive!r} and {negative!r} are the same token, {ids[0]}")
    return ids[0], ids[1]
