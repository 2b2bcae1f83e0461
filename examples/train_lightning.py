"""Lightning saves and restores the provider's position with every checkpoint."""

import jets
import lightning
import torch

import dataprovider as dp


class Tagger(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch.jets), batch.class_index)

    def validation_step(self, batch):
        self.log(
            "accuracy",
            (self.layer(batch.jets).argmax(1) == batch.class_index).float().mean(),
            sync_dist=True,
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def loader(split, **options):
    sources = [
        dp.H5Source(path, fields, class_name=name, split=split)
        for path, fields, name in jets.write()
    ]
    return dp.DataProvider(
        sources, batch_size=64, world_size="auto", make_class_index=True, **options
    ).torch()


if __name__ == "__main__":
    trainer = lightning.Trainer(max_epochs=2, limit_val_batches=3, logger=False)
    trainer.fit(Tagger(), loader((0, 0.8)), loader((0.8, 1), shuffle="once"))
    print(f"accuracy {trainer.callback_metrics['accuracy']:.3f}")
