"""Translation over HTTP."""

DEFAULT_QUEUE_SIZE = 64  # the maximum number of short requests in flight
