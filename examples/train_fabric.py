"""Lightning Fabric, with a checkpoint in the middle of an epoch that resumes on any number of
devices.

python examples/jets.py
python examples/train_fabric.py --devices 2 --stop-after 7
python examples/train_fabric.py
"""

import argparse
import json
from pathlib import Path

import jets
import lightning
import torch

import dataprovider as dp

EPOCHS = 2
CHECKPOINT = Path("fabric.ckpt")


def train(fabric, provider, stop_after):
    """Returns the (file, row) pairs of each batch."""
    # The provider shards by itself, so it takes the place of `fabric.setup_dataloaders`.
    loader = provider.torch(fabric.device)
    model = torch.nn.Linear(4, 2)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))

    state = {"model": model, "optimizer": optimizer, "data": loader}
    if CHECKPOINT.exists():
        fabric.load(CHECKPOINT, state)

    seen = []
    while loader.epoch < EPOCHS:
        for batch in loader:
            optimizer.zero_grad()
            fabric.backward(torch.nn.functional.cross_entropy(model(batch.jets), batch.class_index))
            optimizer.step()
            seen.append(batch.file_index.tolist())
            if len(seen) == stop_after:
                fabric.save(CHECKPOINT, state)
                return seen
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--stop-after", type=int, help="steps")
    arguments = parser.parse_args()
    fabric = lightning.Fabric(accelerator=arguments.accelerator, devices=arguments.devices)
    fabric.launch()
    options = dict(batch_size=50, world_size="auto", make_class_index=True, make_file_index=True)
    with dp.DataProvider(jets.write(), **options) as provider:
        seen = train(fabric, provider, arguments.stop_after)
    Path(f"seen-{fabric.global_rank}.json").write_text(json.dumps(seen))
