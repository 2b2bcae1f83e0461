"""What the commands `inspect`, `bench` and `preview` find out about a user's files.

`entries` describes each dataset. `suggestion` writes a first config, in these steps:

1. `held_out` sets test and validation data aside.
2. `conventions` says what a sample is in formats that have a specification. For all other files,
   `patterns` goes by the names and shapes of the datasets. Each gives a list of `Choice` objects.
3. Each choice is tried on the first file, and `labels` looks for its classes.
4. A single choice without a doubt is the answer. In all other cases the user is asked, because a
   config that serves the wrong rows looks just like one that serves the right ones.
"""
