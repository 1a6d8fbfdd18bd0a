from trt_async.cli import main

main()
