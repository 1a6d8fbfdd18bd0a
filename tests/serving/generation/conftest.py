from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("tritonclient") and find_spec("grpc") else ["*"]
