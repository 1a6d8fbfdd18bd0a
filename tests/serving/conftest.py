from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("starlette") and find_spec("prometheus_client") else ["*"]
