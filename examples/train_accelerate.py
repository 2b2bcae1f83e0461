"""Hugging Face Accelerate, with gradient accumulation and a checkpoint in the middle of an epoch.

python examples/jets.py
torchrun --nproc-per-node 2 examples/train_accelerate.py --cpu --stop-after 3
torchrun --nproc-per-node 2 examples/train_accelerate.py --cpu
"""

import argparse
import json
import math
from pathlib import Path

import jets
import torch
from accelerate import Accelerator

import dataprovider as dp

EPOCHS, ACCUMULATION = 2, 4


def train(accelerator, provider, stop_after):
    """Returns, for each batch, its (file, row) pairs, whether it ended an update, and the learning
    rate after it.
    """
    # The provider shards by itself, and `prepare` leaves it as it is. So it needs its device here.
    loader = provider.torch(accelerator.device)
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    # len(loader) is for one process, and a prepared scheduler steps once for each process.
    updates = EPOCHS * math.ceil(len(loader) / ACCUMULATION)
    scheduler = torch.optim.lr_scheduler.LinearLR(
        optimizer, 1.0, 0.0, updates * accelerator.num_processes
    )
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    accelerator.register_for_checkpointing(loader)  # `prepare` does this only for a DataLoader
    if Path("checkpoint").exists():
        accelerator.load_state("checkpoint")

    log = []
    while loader.epoch < EPOCHS:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(
                    torch.nn.functional.cross_entropy(model(batch.jets), batch.class_index)
                )
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            log.append(
                (batch.file_index.tolist(), accelerator.sync_gradients, scheduler.get_last_lr()[0])
            )
            if sum(synced for _, synced, _ in log) == stop_after:
                accelerator.save_state("checkpoint")
                return log
    return log


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--stop-after", type=int, help="updates")
    arguments = parser.parse_args()
    accelerator = Accelerator(cpu=arguments.cpu, gradient_accumulation_steps=ACCUMULATION)
    options = dict(batch_size=50, world_size="auto", make_class_index=True, make_file_index=True)
    with dp.DataProvider(jets.write(), **options) as provider:
        log = train(accelerator, provider, arguments.stop_after)
    Path(f"log-{accelerator.process_index}.json").write_text(json.dumps(log))
    accelerator.end_training()
