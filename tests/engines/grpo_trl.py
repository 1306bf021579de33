"""TRL's own `GRPOTrainer` on a CPU. Under torchrun, with FOLDER and URL, it trains on ZeRO-3.

That needs a new process, since transformers looks for DeepSpeed only when it is imported.
"""

import sys
from pathlib import Path

import pydist
from tests.engines.servers import assert_serves, build
from tests.flat_trainers import import_deepspeed, no_gather


def grpo_trainer(folder, options, peft_config=None):
    import datasets
    import trl

    return trl.GRPOTrainer(
        model=str(folder / "model"),
        reward_funcs=lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids],
        train_dataset=datasets.Dataset.from_dict({"prompt": ["w5 w6", "w7 w8"] * 2}),
        peft_config=peft_config,
        args=trl.GRPOConfig(
            output_dir=folder / "out",
            use_cpu=True,
            bf16=False,
            use_vllm=True,
            max_steps=2,
            learning_rate=1e-3,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=4,
            save_strategy="no",
            logging_steps=1,
            **options,
        ),
    )


def train_on_zero_3(folder, url):
    deepspeed = import_deepspeed()
    whole = build("llama", 0)  # Any model that is built later is sharded.
    pydist.use_in_trl()
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000}
    settings = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}
    options = {"vllm_mode": "server", "vllm_server_base_url": url, "deepspeed": settings}
    trainer = grpo_trainer(folder, options)
    trainer.train()
    assert trainer.model.lm_head.weight.numel() == 0, "it is not sharded"
    with no_gather():
        trainer.vllm_generation.sync_weights()

    with deepspeed.zero.GatheredParameters(list(trainer.model.parameters())):
        assert not trainer.model.lm_head.weight.equal(whole.lm_head.weight)
        whole.load_state_dict(trainer.model.state_dict())
    assert_serves(url, whole)


if __name__ == "__main__":
    train_on_zero_3(Path(sys.argv[1]), sys.argv[2])
