"""Keras 3, with two inputs, and one target for two outputs.

Choose the back end with KERAS_BACKEND.
"""

import jets
import keras

import dataprovider as dp

inputs = {"jets": keras.Input((4,)), "tracks": keras.Input((6,))}
both = keras.layers.Concatenate()(list(inputs.values()))
model = keras.Model(
    inputs, [keras.layers.Dense(2, "softmax")(each) for each in (both, inputs["jets"])]
)
model.compile(keras.optimizers.SGD(0.1), ["categorical_crossentropy"] * 2)
x = {"jets": "jets", "tracks": "tracks"}

with dp.DataProvider(jets.write(), batch_size=64, make_one_hot=True) as train:
    model.fit(train.keras(x=x, y=["one_hot", "one_hot"]), epochs=2, verbose=2)

with dp.DataProvider(jets.write(), batch_size=256, shuffle=False, make_one_hot=True) as test:
    loss = model.evaluate(test.keras(x=x, y=["one_hot", "one_hot"]), verbose=0, return_dict=True)[
        "loss"
    ]
    predictions, _ = model.predict(test.keras(x=x), verbose=0)
    print(f"{len(predictions)} predictions in file order, loss {loss:.3f}")
