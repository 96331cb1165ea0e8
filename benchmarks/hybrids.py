"""Write networks with attention or layer norm as ONNX files: timm's, and Whisper's encoder."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

import onnx

WHISPER = "whisper_tiny_encoder"
HYBRIDS = (
    *("efficientformerv2_s0", "vit_tiny_patch16_224", "levit_128s", "mobilevit_xxs"),
    *("convnext_atto", WHISPER),
)


def _from_timm(name: str) -> tuple[Any, tuple[int, ...]]:
    """With seeded weights. timm starts norms as identities and some branches at zero, which an
    exporter would drop, and which would hide a wrong result."""
    import timm
    import torch

    if not timm.is_model(name):
        raise SystemExit(f"{name} is not a file, a network of the benchmarks or a model of timm")
    torch.manual_seed(0)
    model = timm.create_model(name)
    shape = model.default_cfg["input_size"]
    with torch.no_grad():
        for key, values in model.named_parameters():
            if "gamma" in key or (values.ndim == 1 and key.endswith("weight")):
                values.uniform_(0.5, 1)
            elif values.ndim == 1 or not values.any():
                values.normal_(0, 0.1)
        # One batch gives each BatchNorm the statistics of its real input.
        for module in model.modules():
            if hasattr(module, "reset_running_stats"):
                module.momentum = None
                module.reset_running_stats()
        model.train()(torch.randn(4, *shape))
    return model, (1, *shape)


def _whisper() -> tuple[Any, tuple[int, ...]]:
    """With OpenAI's weights, for 30 seconds of sound."""
    # transformers would take our kernels.py for its optional package of that name.
    sys.modules.setdefault("kernels", None)
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained("openai/whisper-tiny", use_kernels=False).encoder
    encoder.register_forward_hook(lambda _, __, result: result.last_hidden_state)
    return encoder, (1, encoder.config.num_mel_bins, 2 * encoder.config.max_source_positions)


def write(name: str, path: Path) -> None:
    """The file appears whole or not at all, since a later run takes it as it is."""
    import torch

    model, shape = _whisper() if name == WHISPER else _from_timm(name)
    draft, options = path.with_suffix(".part"), {"opset_version": 17, "input_names": ["x"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (torch.randn(shape),), draft, dynamo=False, **options)
    draft.replace(path)


def is_hybrid(path: Path) -> bool:
    """Whether the model has a layer norm, or multiplies two matrices that its input decides."""
    graph = onnx.load(path, load_external_data=False).graph
    variable = {x.name for x in graph.input} - {x.name for x in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Attention", "LayerNormalization", "RMSNormalization"):
            return True
        if node.op_type in ("MatMul", "Einsum") and variable.issuperset(node.input):
            return True
        if not variable.isdisjoint(node.input):
            variable.update(node.output)
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=HYBRIDS, help=f"of timm's models, or {WHISPER}")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        write(name, path := args.folder / f"{name}.onnx")
        print(path)


if __name__ == "__main__":
    main()
