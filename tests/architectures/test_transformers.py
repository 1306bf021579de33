"""Part of the transformers sweep, the same models under FSDP2 and TP, and real hub files."""

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import pydist
from pydist.nn import materialize_buffers, materialize_meta
from tests.architectures import tiny
from tests.architectures.against_transformers import check, companions, everything, on_meta, stored
from tests.models import assert_same
from tests.ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::transformers|torch")]
ARCHITECTURES = """
AfmoeForCausalLM AlbertForMaskedLM BambaForCausalLM BartForCausalLM BeitModel BertForMaskedLM
BloomForCausalLM CLIPModel CohereForCausalLM ConvNextModel DebertaV2ForMaskedLM
DeepseekV2ForCausalLM DeepseekV3ForCausalLM Dinov2Model DistilBertForMaskedLM EncodecModel
Ernie4_5_MoeForCausalLM FalconH1ForCausalLM GPT2LMHeadModel GPTJForCausalLM GPTNeoXForCausalLM
Gemma2ForCausalLM Gemma3ForCausalLM Gemma3ForConditionalGeneration Glm4MoeForCausalLM
GptOssForCausalLM GraniteMoeForCausalLM HubertModel
Inkling2ForConditionalGeneration JambaForCausalLM Llama4ForCausalLM
LlamaForCausalLM LlavaForConditionalGeneration Mamba2ForCausalLM MarianMTModel MiniMaxM2ForCausalLM
Mistral3ForConditionalGeneration MixtralForCausalLM ModernBertForMaskedLM NomicBertForMaskedLM
OPTForCausalLM OlmoeForCausalLM Phi3ForCausalLM PhimoeForCausalLM Qwen2MoeForCausalLM
Qwen2_5_VLForConditionalGeneration Qwen3MoeForCausalLM Qwen3NextForCausalLM
Qwen3VLMoeForConditionalGeneration RobertaForMaskedLM SiglipModel T5ForConditionalGeneration
ViTModel Wav2Vec2Model WhisperForCausalLM
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_loading_saving_and_syncing(name, tmp_path):
    check(name, tmp_path)


def sharded(module, scheme):
    """With tp, every matrix is cut along its last dim, and FSDP2 then cuts its first."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    made = {}
    for child in module.modules() if "tp" in scheme else ():
        for key, weight in child.named_parameters(recurse=False):
            if weight.ndim > 1 and weight.shape[-1] % 2 == 0:
                cut = distribute_tensor(weight.data, mesh["tp"], [Shard(-1)], src_data_rank=None)
                setattr(child, key, made.setdefault(weight, torch.nn.Parameter(cut)))
    if "fsdp" in scheme:
        fully_shard(module, mesh=mesh["dp"] if "tp" in scheme else init_device_mesh("cpu", (4,)))
    return module


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("MixtralForCausalLM", "fsdp over tp"),
        ("Qwen2_5_VLForConditionalGeneration", "fsdp"),
        ("NomicBertForMaskedLM", "fsdp over tp"),
        ("DeepseekV3ForCausalLM", "tp"),
    ],
)
@on_ranks(4)
def test_sharded_models(rank, name, scheme, tmp_path):
    tiny.quiet()
    original = tiny.model(name, torch.float32)
    original.save_pretrained(tmp_path / "theirs")
    pydist.barrier()
    module = materialize_meta(sharded(on_meta(original), scheme))
    layout = pydist.layout_of(module)
    pydist.load_checkpoint(tmp_path / "theirs", layout, into=module)
    tensors = everything(materialize_buffers(module))
    whole = {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in tensors.items()}
    assert_same(whole, everything(original))
    pydist.save_checkpoint(tmp_path / "ours", layout, module)
    assert_same(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))
    assert companions(tmp_path / "ours") == companions(tmp_path / "theirs")


@on_ranks(2)
def test_transformers_own_tensor_parallelism(rank, tmp_path):
    tiny.quiet()
    tiny.model("Qwen3MoeForCausalLM", torch.float32).save_pretrained(tmp_path / "theirs")
    pydist.barrier()
    settings = transformers.distributed.DistributedConfig(tp_size=2)
    module = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "theirs", distributed_config=settings
    )
    assert any(isinstance(tensor, DTensor) for tensor in module.parameters())
    pydist.save_checkpoint(tmp_path / "ours", pydist.layout_of(module), module)
    assert_same(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))


@pytest.mark.filterwarnings("ignore:.*has no place for")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google-bert/bert-base-cased", "AutoModelForMaskedLM"),
        ("facebook/dinov2-small", "AutoModel"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    ],
)
def test_files_from_the_hub(hub, name, kind, tmp_path):
    reference = getattr(transformers, kind).from_pretrained(hub(name))
    module = materialize_meta(on_meta(reference))
    pydist.load_checkpoint(name, pydist.layout_of(module), into=module, revision="main")
    assert_same(everything(materialize_buffers(module)), everything(reference))
    reference.save_pretrained(tmp_path / "theirs")
    pydist.save_checkpoint(tmp_path / "ours", pydist.layout_of(reference), reference)
    assert_same(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))
