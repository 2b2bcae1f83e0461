"""The picture that `dataprovider preview` draws."""
