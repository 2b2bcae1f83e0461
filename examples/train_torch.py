"""A plain PyTorch loop."""

import jets
import torch

import dataprovider as dp

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(4, 2).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

with dp.DataProvider(
    jets.write(), batch_size=64, class_weights="balanced", make_class_index=True
) as provider:
    loader = provider.torch(device)
    for _ in range(3):
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(model(batch.jets), batch.class_index)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"loss {loss.item():.3f}")
