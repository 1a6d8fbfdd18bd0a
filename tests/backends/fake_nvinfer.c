/* The entry points of TensorRT's libraries. fake_nvinfer.py makes the objects that they return. */
void *(*fake_runtime)(void *logger), *(*fake_builder)(void *logger), *(*fake_parser)(void *network);

void *createInferRuntime_INTERNAL(void *logger) { return fake_runtime(logger); }
void *createInferBuilder_INTERNAL(void *logger) { return fake_builder(logger); }
void *createNvOnnxParser_INTERNAL(void *network) { return fake_parser(network); }
int initLibNvInferPlugins(void) { return 1; }

/* The bindings link to these, and the tests never get to them. */
void *createInferRefitter_INTERNAL(void) { return 0; }
void *createNvOnnxParserRefitter_INTERNAL(void) { return 0; }
void *getBuilderPluginRegistry(void) { return 0; }
void *getPluginRegistry(void) { return 0; }
int getNvOnnxParserVersion(void) { return 0; }
