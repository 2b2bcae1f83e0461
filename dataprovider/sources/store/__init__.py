"""The sample store: named sets that many processes add to while training reads them."""
