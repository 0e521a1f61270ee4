"""Has GPTQModel, AutoAWQ and ModelOpt each quantize one tiny model. They are too heavy to install in CI.

With those installed, run `python -m tests.engine.models.quantized.write [NAME ...]`. Each folder gets the
library's checkpoint, and in unpacked.json the logits of the weights as that library unpacks them.
On two cores, GPTQModel needs GPTQMODEL_CPU_WORKERS=2.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from common.settings import DEFAULT_MODEL

HERE = Path(__file__).parent
SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
TOKENS = [3, 1, 4, 15, 9, 26]
KEPT = ("config.json", "hf_quant_config.json", "model.safetensors")


def samples():
    tokens = torch.randint(32, (16, 1, 64), generator=torch.manual_seed(1))
    return [{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in tokens]


def gptqmodel(source, folder, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(group_size=32, device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(str(source), config)
    model.quantize(samples())
    model.save(str(folder))
    model = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.GPTQ_TORCH, dtype=torch.float16).model
    packed = {name: each for name, each in model.named_modules() if hasattr(each, "qweight")}
    for each in packed.values():
        each.scales = each.scales.float()
    return {name: each.dequantize_weight().T for name, each in packed.items()}


def autoawq(source, folder):
    """Only its packing. Its search for scales, which changes no layout, needs an old transformers."""
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm
    from transformers import AwqConfig

    model, unpacked = AutoModelForCausalLM.from_pretrained(source), {}
    quantizer = AwqQuantizer.__new__(AwqQuantizer)
    quantizer.w_bit, quantizer.group_size, quantizer.zero_point = 4, 32, True
    for name, module in list(model.named_modules()):
        if name.endswith("_proj"):
            module.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(module.weight.data)
            packed = WQLinear_GEMM.from_linear(
                module, 4, 32, False, scales.T.contiguous(), zeros.T.contiguous()
            )
            model.set_submodule(name, packed)
            unpacked[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T
    model.config.quantization_config = AwqConfig(bits=4, group_size=32)
    model.save_pretrained(folder)
    return unpacked


def modelopt(source, folder, recipe):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
    from safetensors.torch import load_file

    model = AutoModelForCausalLM.from_pretrained(source)
    quantization.quantize(model, getattr(quantization, recipe), lambda model: [model(**x) for x in samples()])
    export_hf_checkpoint(model, export_dir=folder)
    tensors, unpacked = load_file(folder / "model.safetensors"), {}
    for name in (each.removesuffix(".weight_scale") for each in tensors if each.endswith(".weight_scale")):
        codes, scale = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
        if codes.dtype == torch.uint8:
            packed = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
            factor = tensors[f"{name}.weight_scale_2"]
            unpacked[name] = packed.dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})
        else:
            unpacked[name] = FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    return unpacked


WRITERS = {
    "gptq-desc-act": partial(gptqmodel, bits=4, sym=False, desc_act=True, act_group_aware=False),
    "gptq-v2": partial(gptqmodel, bits=4, sym=True, desc_act=False, format="gptq_v2"),
    "gptq-8-bits": partial(gptqmodel, bits=8, sym=False, desc_act=True, act_group_aware=False),
    "awq": autoawq,
    "modelopt-nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "modelopt-fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
}


@torch.no_grad()
def write(name, scratch):
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen2", **SIZES, **HEADS, initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor += torch.randn_like(tensor) * 0.2
        tensor.copy_(tensor.bfloat16())  # as GPTQModel saves what it does not quantize
    model.save_pretrained(source := scratch / "source")
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(source)  # GPTQModel insists on one
    model.float()
    for module, weight in WRITERS[name](source, scratch / name).items():
        model.get_submodule(module).weight.copy_(weight)
    (HERE / name).mkdir(exist_ok=True)
    for path in (scratch / name / each for each in KEPT):
        if path.exists():
            shutil.copyfile(path, HERE / name / path.name)
    logits = [round(each, 6) for each in model(torch.tensor([TOKENS])).logits[0, -1].tolist()]
    (HERE / name / "unpacked.json").write_text(json.dumps({"tokens": TOKENS, "logits": logits}) + "\n")


if __name__ == "__main__":
    for each in sys.argv[1:] or WRITERS:
        with tempfile.TemporaryDirectory() as scratch:
            write(each, Path(scratch))
