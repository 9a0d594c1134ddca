"""The error of 16-bit logits with pretrained weights, beside PyTorch's autocast.

python benchmarks/accuracy.py
"""

import models
import timm
import torch
from matplotlib import cbook
from PIL import Image
from tvm.relax.frontend.torch import from_exported_program

import tvm_layout_ext as tle
from tvm_layout_ext.ir.runner import Runner


def main() -> None:
    net = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg"))
    torch.manual_seed(0)
    views = [photo, photo.crop((100, 0, 400, 300)), photo.rotate(90)]
    batch = torch.stack([*map(prepare, views), torch.randn(3, 224, 224)])
    mod = from_exported_program(torch.export.export(net, (batch,)))

    def error(logits: torch.Tensor) -> str:
        return f"{models.error(list(logits.float().numpy()), list(want.numpy())):.2%}"

    models.print_header("type", "AutoCast", "PyTorch autocast")
    with torch.no_grad():
        want = net(batch)
        for dtype in "float16", "bfloat16":
            (ours,) = Runner(mod, tle.compile(mod, dtype=dtype))(batch.numpy())
            with torch.autocast("cpu", getattr(torch, dtype)):
                theirs = net(batch)
            models.print_row(dtype, error(torch.from_numpy(ours)), error(theirs))


if __name__ == "__main__":
    main()
