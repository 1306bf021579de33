"""Small steps of weights, and a slow reader of patches written from docs/delta.md alone."""

import torch


def stepped(full, seed, share=0.01):
    """So many of the words move to a neighbouring value."""
    random, result = torch.Generator().manual_seed(seed), {}
    for name, tensor in full.items():
        words = tensor.clone().view({2: torch.int16, 4: torch.int32}[tensor.itemsize])
        words += (torch.rand(words.shape, generator=random) < share) * (
            1 << 8 * words.itemsize - 16
        )
        result[name] = words.view(tensor.dtype)
    return result


def patched(words, patch, size, lowest, length):
    """`words` are unsigned integers of `size` bytes."""
    bits, result = (byte >> at & 1 for byte in patch for at in range(8)), list(words)

    def number(count):
        return sum(next(bits) << at for at in range(count))

    def unary():
        return next(zeros for zeros, bit in enumerate(bits) if bit)

    def golomb(low):
        count = unary() + low
        return (1 << count) + number(count) - (1 << low)

    top = number(8) if patch else 0
    classes = [min(max(top - (x >> lowest) % (1 << length), 0), 15) for x in words]
    for wanted in range(16) if patch else ():
        members, rank = [at for at, its in enumerate(classes) if its == wanted], -1
        if count := golomb(0):
            gap_bits, step_bits = number(5), number(6)
        for _ in range(count):
            rank += 1 + (unary() << gap_bits) + number(gap_bits)
            step = (-1) ** number(1) * (golomb(step_bits) + 1)
            result[members[rank]] = (words[members[rank]] + step) % 256**size
    return result
