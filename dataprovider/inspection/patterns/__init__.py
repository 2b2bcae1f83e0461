"""What a sample is in files that follow no convention.

`layouts` is the way in. It first finds the places that hold like data: whole files, like `groups`,
or `families` of datasets. `samples` then decides between a whole place and its `rows`.
"""
