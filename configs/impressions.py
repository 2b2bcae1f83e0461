def clicks(line):
    """`user <tab> history <tab> item-clicked ...` gives a row for each item that was clicked."""
    user, history, shown = line.split("\t")
    items = [each.split("-") for each in shown.split()]
    history = [int(item) for item in history.split()]
    return [
        {"user": user, "history": history, "item": int(item)}
        for item, clicked in items
        if clicked == "1"
    ]
