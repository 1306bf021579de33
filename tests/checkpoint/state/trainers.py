"""FSDP2 and megatron-core trainers of one tiny model, each with its own real optimizer."""

import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import pydist
from tests.architectures.megatron_rank import gpt_model, on_the_cpu
from tests.models import config, expected, transformers_model

SIZES = {"hidden_size": 32, "rms_norm_eps": 1e-6, "max_position_embeddings": 16}
DENSE = config("qwen3", tie_word_embeddings=True, **SIZES)
SPARSE = config("qwen2_moe", **SIZES)
ADAM = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-8}


def sharded(model):
    if dist.is_initialized():
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (*(x for x in model.modules() if "DecoderLayer" in type(x).__name__), model):
            fully_shard(part, mesh=mesh)
    return model


def in_groups(parameters):
    """As Megatron has them: norms and biases do not decay."""
    trained = [x for x in parameters if x.requires_grad]
    return [
        {"params": [x for x in trained if x.ndim > 1], "weight_decay": 0.1},
        {"params": [x for x in trained if x.ndim == 1], "weight_decay": 0.0},
    ]


def gradients(model, step):
    """By logical name, and the same in any layout. Each is a bfloat16."""
    random = torch.Generator().manual_seed(step)
    shapes = sorted(model.shapes.items())
    return {name: torch.randn(x, generator=random).bfloat16().float() for name, x in shapes}


def first_weights(model, seed):
    return {name: x / 4 for name, x in gradients(model, 1000 + seed).items()}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def unbroken(model, steps):
    """The weights after so many steps, by logical name, from torch's AdamW on whole tensors."""
    weights = {name: torch.nn.Parameter(x) for name, x in first_weights(model, 0).items()}
    optimizer = torch.optim.AdamW(in_groups(weights.values()), **ADAM)
    for step in range(steps):
        for name, gradient in gradients(model, step).items():
            weights[name].grad = gradient
        optimizer.step()
    return {name: weight.detach() for name, weight in weights.items()}


class Trainer:
    def assert_is_unbroken(self, steps):
        """A bfloat16 weight must be the very one to which its master rounds, but for a few ties."""
        wanted = expected(unbroken(self.layout.model, steps), self.layout, rank())
        for name, parameter in self.named.items():
            own = getattr(parameter, "_local_tensor", parameter)
            assert ((own - wanted[name]).abs() > 1e-6).sum() <= (own.itemsize == 2), name

    def local_gradients(self, step):
        return expected(gradients(self.layout.model, step), self.layout, rank())

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}


class Fsdp(Trainer):
    def __init__(self, values, seed=0):
        self.model = sharded(transformers_model(values))
        self.layout = pydist.layout_of(self.model)
        pydist.Resharder(pydist.plan_reshard(whole(self.layout), self.layout)).run(
            None if rank() else first_weights(self.layout.model, seed), self.model
        )
        self.named = dict(self.model.named_parameters())
        self.optimizer = torch.optim.AdamW(in_groups(self.model.parameters()), **ADAM)

    def step(self, number):
        local = self.local_gradients(number)
        for name, parameter in self.model.named_parameters():
            parameter.grad = torch.empty_like(parameter)
            getattr(parameter.grad, "_local_tensor", parameter.grad).copy_(local[name])
        self.optimizer.step()


def pretend_cuda():
    """Megatron's optimizers know a parameter's dtype by the name of its CUDA type."""
    warnings.filterwarnings("ignore", module="megatron|torch")
    on_the_cpu()
    real = torch.Tensor.type
    mock.patch(
        "torch.Tensor.type",
        lambda self, *x: real(self, *x) if x else real(self).replace("torch.", "torch.cuda."),
    ).start()
    for name in ("synchronize", "empty_cache"):
        mock.patch(f"torch.cuda.{name}").start()
    for name in ("zeros", "tensor"):
        make = getattr(torch, name)

        def on_host(*arguments, make=make, **options):
            return make(*arguments, **{k: x for k, x in options.items() if x != "cuda"})

        mock.patch(f"torch.{name}", on_host).start()


class Megatron(Trainer):
    def __init__(
        self,
        values,
        seed=0,
        *,
        tp=1,
        pp=1,
        ep=1,
        vpp=None,
        bf16=True,
        is_spread=True,
        overlaps=False,
        **optimizer_options,
    ):
        from megatron.core import distributed, optimizer

        config = transformers_model(values).config
        dtype = torch.bfloat16 if bf16 else torch.float32
        chunks = gpt_model(config, tp, ep, pp=pp, vpp=vpp, params_dtype=dtype, bf16=bf16)
        chunks = [chunk.to(dtype) for chunk in (chunks if vpp else [chunks])]
        spec = pydist.ModelSpec.from_hf_config(config)
        self.layout = pydist.layout_of(chunks, model=spec)
        local = expected(first_weights(spec, seed), self.layout, dist.get_rank())
        self.named = dict((torch.nn.ModuleList(chunks) if vpp else chunks[0]).named_parameters())
        for name, parameter in self.named.items():
            parameter.data.copy_(local[name])
        options = distributed.DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=is_spread,
            overlap_param_gather=overlaps,
        )
        self.model = [distributed.DistributedDataParallel(x.config, options, x) for x in chunks]
        settings = optimizer.OptimizerConfig(
            lr=ADAM["lr"],
            adam_beta2=ADAM["betas"][1],
            weight_decay=0.1,
            clip_grad=0.0,
            bf16=bf16,
            params_dtype=dtype,
            use_distributed_optimizer=is_spread,
            **optimizer_options,
        )
        self.optimizer = optimizer.get_megatron_optimizer(settings, self.model)
        for group in self.optimizer.param_groups:  # As its scheduler would.
            group["weight_decay"] = 0.1 * group["wd_mult"]

    def step(self, number):
        local = self.local_gradients(number)
        for name, parameter in self.named.items():
            parameter.main_grad.copy_(local[name])
        self.optimizer.step()

    def learn(self, number):
        """A real step, in which the rows that pad the vocabulary learn too."""
        from megatron.core.distributed import finalize_model_grads

        (model,), tokens = self.model, torch.arange(number, number + 9)[None]
        model.zero_grad_buffer()
        mask = torch.ones(1, 1, 8, 8).triu(1).bool()
        logits = model(tokens[:, :-1], torch.arange(8)[None], mask)
        torch.nn.functional.cross_entropy(logits[0].float(), tokens[0, 1:]).backward()
        finalize_model_grads(self.model)
        self.optimizer.step()


def whole(layout):
    """All of its model on rank 0, by logical names and in float32."""
    shapes = layout.model.shapes
    pieces = [pydist.Piece(name, (0,) * len(shape), shape, name) for name, shape in shapes.items()]
    return pydist.Layout.from_pieces(pydist.ModelSpec.from_shapes(shapes), {0: pieces})
