"""A batch is a pytree. With `drop_last`, all have one shape, so the step compiles once."""

import jax
import jax.numpy as jnp
import jets

import dataprovider as dp


@jax.jit
def step(weights, batch):
    print("compiling")

    def loss_of(weights):
        return -(jax.nn.log_softmax(batch.jets @ weights) * batch.one_hot).sum(axis=1).mean()

    loss, gradient = jax.value_and_grad(loss_of)(weights)
    return weights - 0.1 * gradient, loss


weights = jnp.zeros((4, 2))
with dp.DataProvider(jets.write(), batch_size=64, drop_last=True, make_one_hot=True) as provider:
    for _ in range(3):
        for batch in provider:
            weights, loss = step(weights, batch)
print(f"loss {loss:.3f}")
