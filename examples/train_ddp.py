"""DistributedDataParallel with a checkpoint that resumes at any world size.

python examples/jets.py
torchrun --nproc-per-node 2 examples/train_ddp.py --stop-after 5
torchrun --nproc-per-node 3 examples/train_ddp.py
"""

import argparse
import json
import os
from pathlib import Path

import jets
import torch
from torch.nn.parallel import DistributedDataParallel

import dataprovider as dp


def train(handle, checkpoint, stop_after=None):
    """Train to the end of the first epoch, or for some steps.

    Returns the (file, row) pairs of each batch.
    """
    model, seen = torch.nn.Linear(4, 2), []
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        handle.load_state_dict(saved["data"])
    parallel, optimizer = (
        DistributedDataParallel(model),
        torch.optim.SGD(model.parameters(), lr=0.1),
    )
    for batch in handle.torch():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(parallel(batch.jets), batch.class_index).backward()
        optimizer.step()
        seen.append(batch.file_index.tolist())
        if len(seen) == stop_after:
            break
    if torch.distributed.get_rank() == 0:  # one rank's state serves every rank
        torch.save({"model": model.state_dict(), "data": handle.state_dict()}, checkpoint)
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--stop-after", type=int)
    parser.add_argument("--class-weights", choices=["balanced"])
    arguments = parser.parse_args()
    torch.distributed.init_process_group("gloo")
    options = dict(
        batch_size=50,
        class_weights=arguments.class_weights,
        make_class_index=True,
        make_file_index=True,
    )
    # The ranks on a node share one service, and so its readers and its cache.
    name = f"jets-{arguments.class_weights}-node-{os.environ['GROUP_RANK']}"
    with dp.connect(
        name, start=dp.DataProvider(jets.write(), **options), world_size="auto"
    ) as handle:
        seen = train(handle, Path("checkpoint.pt"), arguments.stop_after)
    Path(f"seen-{torch.distributed.get_rank()}.json").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()
