"""How processes talk: the comm drivers, the messages, and the socket whose closing tells of a
death.
"""
