"""Every patch of TensorFlow, Keras 3 and tf-keras, and every private name of theirs that we use.

Each feature lists what it patches and what else it uses, and says whether results or only timing depend on
it. Features are installed in the order of this file. So where several patch one function, a later one wraps
the earlier ones. Other packages reach a private name only through a constant of this file, or through a
function in this package. Importing this file imports neither TensorFlow nor Keras.
"""

from launcher.internals.names import Feature, Name

SUPPORTED = "Use TensorFlow 2.16 to 2.22, with Keras 3.0 to 3.16."


def _all(owner: str, attributes: str) -> list[Name]:
    return [Name(f"{owner}{'.' if ':' in owner else ':'}{each}") for each in attributes.split()]


def _in_code(owner: str, words: str, since: tuple[int, ...] = ()) -> list[Name]:
    return [Name(f"{owner}.{each}", is_in_code=True, since=since) for each in words.split()]


_TF = "tensorflow.python"
_NATIVE = f"{_TF}.pywrap_tfe"
_CONTEXT = f"{_TF}.eager.context:Context"
_SESSION = f"{_TF}.client.session:BaseSession"
_FUNCTIONS = f"{_TF}.eager.polymorphic_function"
_CONCRETE = f"{_FUNCTIONS}.concrete_function:ConcreteFunction"
_FUNC_GRAPH = f"{_TF}.framework.func_graph:FuncGraph"
_RESOURCES = f"{_TF}.ops.resource_variable_ops"
_DATA = f"{_TF}.data.ops"
_DISTRIBUTE = f"{_TF}.distribute.distribute_lib"
_COORDINATOR = f"{_TF}.distribute.coordinator.cluster_coordinator"
_PROFILER = f"{_TF}.profiler.internal._pywrap_profiler"
_SLURM = "tensorflow:distribute.cluster_resolver.SlurmClusterResolver"

# What several features patch or use.

ENSURE_INITIALIZED = Name(f"{_CONTEXT}.ensure_initialized", "self")
CALL_FLAT = Name(f"{_CONCRETE}._call_flat", "self tensor_inputs captured_inputs")
EXTEND_GRAPH = Name(f"{_SESSION}._extend_graph", "self")
SESSION_RUN_FLAT = Name(f"{_SESSION}._run", "self handle fetches feed_dict")
IS_RECORDING = Name(f"{_TF}.eager.record:could_possibly_record")
DEFAULT_STRATEGY = Name(f"{_DISTRIBUTE}:_DefaultDistributionStrategy")
_GRADIENT = Name("tensorflow:GradientTape.gradient")
_MAKE_SERVER = Name("tensorflow:distribute.Server.__init__")
_MAKE_MULTI_WORKER = Name("tensorflow:distribute.MultiWorkerMirroredStrategy.__init__")
_MAKE_PARAMETER_SERVER = Name("tensorflow:distribute.ParameterServerStrategy.__init__")
_READING_GRAPHS = [
    Name("tensorflow:Graph._get_function"),
    *_all(_FUNC_GRAPH, "outer_graph captures external_captures variables"),
    *_all(_CONCRETE, "graph captured_inputs"),
    *_in_code(_CONCRETE, "_attrs"),
    *_all(f"{_FUNCTIONS}.atomic_function:AtomicFunction", "graph cached_definition"),
]

# Scripts that run on every worker.

ENABLE_COLLECTIVE_OPS = Name(f"{_CONTEXT}.enable_collective_ops", "self server_def")
IMPLICIT_JOINING = Feature(
    "results",
    "a script with no strategy cannot join the other workers",
    [ENSURE_INITIALIZED, ENABLE_COLLECTIVE_OPS],
    _all(_CONTEXT, "configure_collective_ops config get_server_def"),
)
OWN_SERVERS = Feature(
    "results",
    "the servers that a script starts cannot be guarded",
    [_MAKE_SERVER, Name("tensorflow:distribute.Server.join")],
)
SAVE_CHECKPOINT = Name(
    f"{_TF}.checkpoint.checkpoint:TrackableSaver.save", "self file_prefix checkpoint_number"
)
RECORD_CHECKPOINT = Name(
    f"{_TF}.checkpoint.checkpoint_management:update_checkpoint_state_internal",
    "save_dir model_checkpoint_path all_model_checkpoint_paths latest_filename",
)
DELETE_CHECKPOINT = Name(f"{_TF}.checkpoint.checkpoint_management:_delete_file_if_exists", "filespec")
WRITE_CHECKPOINT = Name("tensorflow:train.Checkpoint._write", "self file_prefix options")
EVERY_WORKER = Feature(
    "results",
    "the workers would overwrite each other's checkpoints",
    [
        *(SAVE_CHECKPOINT, RECORD_CHECKPOINT, DELETE_CHECKPOINT, WRITE_CHECKPOINT),
        *(Name("tensorflow:train.Checkpoint.save"), _MAKE_MULTI_WORKER),
    ],
)
VOCABULARIES = Feature(
    "results",
    "the workers' lookup tables cannot be compared",
    [Name("tensorflow:lookup.KeyValueTensorInitializer.__init__")],
)

# Shared steps. The first three list what tensorflow.py, collectives.py and datasets.py use.

PARTITIONING = Feature(
    "results",
    "steps cannot be shared",
    uses=[
        *_READING_GRAPHS,
        IS_RECORDING,
        Name("tensorflow.core.framework.attr_value_pb2:AttrValue"),
        Name("tensorflow.core.framework.function_pb2:FunctionDef"),
        Name(f"{_TF}.framework.op_def_registry:get"),
        Name(f"{_TF}.framework.function_def_to_graph:function_def_to_graph"),
        *_all(
            f"{_TF}.framework.config",
            "is_op_determinism_enabled enable_op_determinism disable_op_determinism",
        ),
        *_all(f"{_TF}.eager.context", "context ensure_initialized eager_mode remove_function"),
        *_all(_CONTEXT, "add_function_def call_function host_address_space _handle"),
        *_all(_NATIVE, "TFE_Py_Execute TFE_ToDlpackCapsule"),
        Name(f"{_TF}.eager.execute:execute", "op_name num_outputs inputs attrs ctx"),
        *_all(f"{_FUNCTIONS}.atomic_function", "InterpolateRuntimeError AtomicFunction.call_flat"),
        *_in_code(_CONCRETE, "_inference_function"),
        *_in_code("tensorflow:errors.OpError", "_message"),
        *_all(f"{_TF}.ops.script_ops", "EagerFunc _py_funcs._funcs"),
        Name(f"{_TF}.framework.ops:EagerTensor._numpy"),
        Name(f"{_RESOURCES}:VariableSpec"),
    ],
)
COLLECTIVES = Feature(
    "results",
    "workers on several hosts cannot sum",
    uses=[
        *_all(_NATIVE, "TFE_EnableCollectiveOps TFE_AbortCollectiveOps TFE_NewContext"),
        *_all(_NATIVE, "TFE_NewContextOptions TFE_ContextOptionsSetConfig TFE_DeleteContextOptions"),
        *_all(f"{_TF}.eager.core", "_NotOkStatusException _status_to_exception"),
        *_in_code(_CONTEXT, "_context_handle _server_def _collective_ops_server_def"),
        *_in_code(
            f"{_TF}.distribute.collective_all_reduce_strategy:CollectiveAllReduceExtended",
            "_communication_options",
        ),
    ],
)
PIPELINES = Feature(
    "results",
    "input pipelines cannot be read",
    uses=[
        *_all("tensorflow:data.Dataset", "_inputs _functions _variant_tensor"),
        *_in_code("tensorflow:Graph", "_functions"),
        *_all(f"{_TF}.data.util.structure", "get_flat_tensor_specs from_compatible_tensor_list"),
        *(Name(f"{_DATA}.zip_op:_ZipDataset"), Name(f"{_DATA}.shard_op:_ShardDataset")),
        Name(f"{_DATA}.dataset_ops:_OptionsDataset"),
        *_in_code(f"{_DATA}.map_op:_MapDataset", "_map_func"),
        *_in_code(f"{_DATA}.map_op:_ParallelMapDataset", "_map_func _num_parallel_calls _deterministic"),
        *_in_code(f"{_DATA}.batch_op:_BatchDataset", "_batch_size _drop_remainder"),
        *_in_code(f"{_DATA}.batch_op:_ParallelBatchDataset", "_batch_size _drop_remainder"),
        *_in_code(
            f"{_DATA}.shuffle_op:_ShuffleDataset", "_buffer_size _seed _seed2 _reshuffle_each_iteration"
        ),
        *_in_code(f"{_DATA}.prefetch_op:_PrefetchDataset", "_buffer_size"),
        *_in_code(f"{_DATA}.repeat_op:_RepeatDataset", "_count"),
        *_in_code(f"{_DATA}.take_op:_TakeDataset", "_count"),
        *_in_code(f"{_DATA}.skip_op:_SkipDataset", "_count"),
    ],
)
SHUFFLE_OP = Name(f"{_TF}.ops.gen_dataset_ops:shuffle_dataset_v3")
LEADING = Feature("results", "steps cannot be shared", [SHUFFLE_OP, CALL_FLAT, _GRADIENT])

# Timing and tracing.

SESSION_RUN = Name(f"{_SESSION}.run", "self fetches feed_dict options run_metadata")
MAKE_CALLABLE = Name(f"{_SESSION}.make_callable", "self fetches feed_list accept_options")
MAKE_FIXED_CALLABLE = Name(f"{_SESSION}._make_callable_from_options", "self callable_options")
SESSION_STEPS = Feature(
    "timing",
    "Session steps are not timed",
    [SESSION_RUN, MAKE_CALLABLE, MAKE_FIXED_CALLABLE],
    [
        *_READING_GRAPHS,
        # These two tell TensorFlow's helper threads from the script's own.
        *_in_code("tensorflow:compat.v1.train.QueueRunner", "QueueRunnerThread"),
        Name("tensorflow:compat.v1.train.LooperThread.run_loop"),
    ],
)
CALL_FUNCTION = Name(f"{_FUNCTIONS}.polymorphic_function:Function.__call__")
FUNCTION_STEPS = Feature(
    "timing",
    "tf.function steps are not timed",
    [CALL_FUNCTION, CALL_FLAT],
    [*_READING_GRAPHS, *_in_code(f"{_FUNCTIONS}.polymorphic_function:Function", "_name")],
)
PROCESS_CLOSURE = Name(f"{_COORDINATOR}:Worker._process_closure", "self closure")
(WORKER_THREAD,) = _in_code(f"{_COORDINATOR}:Worker", "WorkerClosure")  # how its name begins
SCHEDULED_STEPS = Feature(
    "timing",
    "ClusterCoordinator steps are not timed",
    [PROCESS_CLOSURE],
    [WORKER_THREAD, *_in_code(f"{_COORDINATOR}:Closure", "_concrete_function")],
)
NEXT_BATCH = Name(f"{_DATA}.iterator_ops:OwnedIterator._next_internal", "self")
NEXT_OPTIONAL_BATCH = Name(f"{_DATA}.iterator_ops:OwnedIterator.get_next_as_optional", "self")
INPUT_WAITS = Feature("timing", "waiting for input is not timed", [NEXT_BATCH, NEXT_OPTIONAL_BATCH])
PROFILER_SESSION, PROFILER_SERVER = _all(_PROFILER, "ProfilerSession start_server")
XSPACE = Name("tensorflow.tsl.profiler.protobuf.xplane_pb2:XSpace")
# A received tensor's size comes from its allocation. Without oneDNN, which TensorFlow turns on for some CPUs
# only, allocations are recorded only between calls of these two C++ functions, which Python does not bind.
RECORD_ALLOCATIONS = "_ZN3tsl23EnableCPUAllocatorStatsEv"
IGNORE_ALLOCATIONS = "_ZN3tsl24DisableCPUAllocatorStatsEv"
PROFILING = Feature(
    "timing",
    "eager steps are not traced",
    [PROFILER_SESSION, PROFILER_SERVER],
    [XSPACE, *_all(f"{_PROFILER}:ProfilerSession", "start export_to_tb")],
)

# Joining a cluster, and hangs.

(FETCH_HANDLER,) = _in_code(SESSION_RUN_FLAT.path, "fetch_handler")
INSPECTING = Feature(
    "timing",
    "what a blocked call waits for is not known",
    uses=[CALL_FLAT, FETCH_HANDLER, *_all(f"{_TF}.client.session:_FetchHandler", "fetches targets")],
)
LIST_DEVICES = Name(f"{_SESSION}.list_devices", "self")
SESSION_JOINING = Feature(
    "timing",
    "a Session that waits for a server is not noticed",
    [EXTEND_GRAPH, LIST_DEVICES],
    [Name(f"{_SESSION}.sess_str")],
)
EAGER_JOINING = Feature(
    "timing",
    "a strategy that waits for a task is not noticed",
    _all(
        _NATIVE,
        "TFE_ContextSetServerDef TFE_ContextSetServerDefWithTimeoutAndRetries TFE_EnableCollectiveOps",
    ),
)
SLURM_RESOLVER = Feature(
    "timing",
    "SlurmClusterResolver does not see the cluster",
    _all(_SLURM, "__init__ cluster_spec num_accelerators"),
)
WAIT_FOR_SESSION = Name(f"{_TF}.training.session_manager:SessionManager.wait_for_session")
WAITING_FOR_CHIEF = Feature(
    "timing",
    "workers look for their chief only every 30 s",
    [WAIT_FOR_SESSION],
    _in_code(f"{_TF}.training.session_manager:SessionManager", "_recovery_wait_secs"),
)
DELETE_COORDINATOR = Name(f"{_COORDINATOR}:ClusterCoordinator.__del__")
COORDINATOR_EXIT = Feature(
    "timing", "a chief may not exit just after a worker was lost", [DELETE_COORDINATOR]
)
CONTEXT_CONFIG = Name(f"{_CONTEXT}.config")
NO_SPINNING = Feature("timing", "idle threads keep spinning", [CONTEXT_CONFIG])
DATASET_SEED = Name(f"{_TF}.data.util.random_seed:get_seed", "seed")
OP_SEED = Name(f"{_TF}.framework.random_seed:get_seed", "op_seed")
SEEDS = Feature("timing", "unseeded datasets and ops draw anew at each start", [DATASET_SEED, OP_SEED])
OWN_LOOPS = Feature("timing", "a loop that is not shared out is not noticed", [_GRADIENT])
DEVICE_SUMS = Feature("timing", "sums do not go through NCCL", [ENSURE_INITIALIZED])

# Placement.

PLACED_STEPS = Feature(
    "results",
    "a placed script's steps cannot be read",
    [SESSION_RUN_FLAT, CALL_FLAT, _GRADIENT],
    [
        *_READING_GRAPHS,
        *_all("tensorflow:Operation", "_id _input_types _is_stateful"),
        Name("tensorflow:DType._is_ref_dtype"),
        *_in_code(f"{_TF}.ops.cond_v2:_CondGradFuncGraph", "_forward_graph"),
        *_in_code(f"{_TF}.ops.while_v2:_WhileBodyGradFuncGraph", "_forward_graph"),
    ],
)
UNIQUE_NAME = Name(f"{_FUNC_GRAPH}.unique_name", "self name mark_as_used")
GRAPH_DEVICE = Name(f"{_FUNC_GRAPH}.device", "self device_name_or_function")
MAKE_STRATEGY = Name(f"{_DISTRIBUTE}:StrategyBase.__init__")
MAKE_VARIABLE = Name(f"{_RESOURCES}:ResourceVariable._init_from_args")
MAKE_LIFTED_VARIABLE = Name(f"{_FUNCTIONS}.polymorphic_function:UnliftedInitializerVariable.__init__")
VARIABLE_HANDLE = Name(f"{_RESOURCES}:BaseResourceVariable.handle")
COLOCATE_VARIABLES = Name(f"{_DISTRIBUTE}:_DefaultDistributionExtended.colocate_vars_with")
FINISH_FUNCTION = Name(f"{_FUNCTIONS}.atomic_function:from_func_graph", "name graph attrs")
TRACE_INPUT_FUNCTION = Name(f"{_DATA}.structured_function:StructuredFunctionWrapper.__init__")
MAKE_SESSION = Name(f"{_SESSION}.__init__", "self target graph config")
AS_GRAPH_DEF = Name("tensorflow:Graph._as_graph_def")
IS_SAVING = Name(f"{_TF}.saved_model.save_context:in_save_context")
DEFAULT_STRATEGY_V1 = Name(f"{_DISTRIBUTE}:_DefaultDistributionStrategyV1")
PLACING = Feature(
    "results",
    "the script cannot be placed",
    [
        *(UNIQUE_NAME, ENSURE_INITIALIZED, MAKE_STRATEGY, _MAKE_MULTI_WORKER, _MAKE_PARAMETER_SERVER),
        *(
            Name(f"tensorflow:{each}config.experimental_connect_to_cluster")
            for each in ("", "compat.v1.", "compat.v2.")
        ),
        *(MAKE_VARIABLE, MAKE_LIFTED_VARIABLE, COLOCATE_VARIABLES, GRAPH_DEVICE, VARIABLE_HANDLE),
        *(FINISH_FUNCTION, TRACE_INPUT_FUNCTION, Name("tensorflow:distribute.ReplicaContext.all_reduce")),
        *(MAKE_SESSION, EXTEND_GRAPH, AS_GRAPH_DEF, Name("tensorflow:train.CheckpointOptions.__init__")),
    ],
    [
        *(IS_SAVING, IS_RECORDING, DEFAULT_STRATEGY, DEFAULT_STRATEGY_V1),
        *_all(f"{_TF}.eager.context", "default_execution_mode EAGER_MODE eager_mode"),
        *_all("tensorflow:Operation", "_set_device_from_string _update_input"),
        *_in_code("tensorflow:Graph", "_lock"),
        Name(f"{_FUNC_GRAPH}.function_captures"),
        Name("tensorflow.core.function.capture.capture_container:FunctionCaptures.by_val_external"),
        *_in_code(f"{_TF}.ops.control_flow_v2_func_graphs:ControlFlowFuncGraph", "is_control_flow_graph"),
        *_in_code(f"{_RESOURCES}:BaseResourceVariable", "_handle _in_graph_mode _shared_name"),
        Name(
            f"{_RESOURCES}:_variable_handle_from_shape_and_dtype", "shape dtype shared_name name graph_mode"
        ),
    ],
)
INITIALIZE_KERAS_VARIABLE = Name("keras.src.backend:Variable._initialize", "self value")
AUTO_JIT_COMPILE = Name("keras:Model._resolve_auto_jit_compile")
(SCRATCH_GRAPH,) = _in_code("keras.src.backend:compute_output_spec", "scratch_graph")
PLACING_KERAS = Feature(
    "results",
    "a Keras model cannot be placed",
    [INITIALIZE_KERAS_VARIABLE, AUTO_JIT_COMPILE],
    [SCRATCH_GRAPH, *_in_code("keras.src.backend:Variable", "_value")],
)

# A script that runs once. This comes after the other hooks of these classes, so that it sees who calls.

AWARENESS = Feature(
    "results",
    "a script that looks at the cluster is not noticed",
    [
        *(_MAKE_SERVER, _MAKE_MULTI_WORKER, _MAKE_PARAMETER_SERVER, Name(f"{_SLURM}.__init__")),
        Name("tensorflow:distribute.cluster_resolver.TFConfigClusterResolver.__init__"),
        Name("tensorflow:compat.v1.distribute.experimental.MultiWorkerMirroredStrategy.__init__"),
        Name("tensorflow:compat.v1.distribute.experimental.ParameterServerStrategy.__init__"),
    ],
)

# Keras 3 and tf-keras. These features are installed when the script imports the package.

_CALLS = "fit evaluate predict train_on_batch test_on_batch predict_on_batch"
_BATCH_EVENTS = " ".join(
    f"on_{mode}_batch_{when}" for mode in ("train", "test", "predict") for when in ("begin", "end")
)


def _sharing(keras: str, patches: list[Name], uses: list[Name]) -> Feature:
    events = "on_train_begin on_train_end on_epoch_begin on_epoch_end on_test_begin on_test_end"
    return Feature(
        "results",
        "cannot train on several workers",
        [
            *_all(
                f"{keras}:Model",
                f"{_CALLS} make_train_function make_test_function make_predict_function export",
            ),
            *_all(
                f"{keras}:callbacks.CallbackList",
                f"{events} {_BATCH_EVENTS.removesuffix('on_predict_batch_end')}",
            ),
            *_all(f"{keras}:layers", "BatchNormalization.call Normalization.adapt Discretization.adapt"),
            Name("tensorflow:saved_model.save"),
            *patches,
        ],
        [
            *(DEFAULT_STRATEGY, Name(f"{keras}:Model._flatten_layers")),
            *_in_code(
                f"{keras}:Model", "train_function test_function predict_function _use_cached_eval_dataset"
            ),
            *_all(f"{keras}:callbacks", "ProgbarLogger TensorBoard RemoteMonitor BackupAndRestore"),
            *_in_code(f"{keras}:callbacks.CSVLogger", "filename csv_file writer append_header"),
            *_in_code(f"{keras}:callbacks.ModelCheckpoint", "best save_best_only filepath"),
            *uses,
        ],
    )


def _timing(keras: str, uses: list[Name]) -> Feature:
    return Feature(
        "timing",
        "Keras's steps are not named",
        [
            *_all(f"{keras}:Model", _CALLS),
            *_all(
                f"{keras}:callbacks.CallbackList", f"on_epoch_begin on_epoch_end on_test_end {_BATCH_EVENTS}"
            ),
            Name(f"{keras}:layers.Layer.__init__"),
        ],
        [*_in_code(f"{keras}:Model", "_use_cached_eval_dataset"), *uses],
    )


MAKE_EPOCH_ITERATOR = Name("keras.src.trainers.epoch_iterator:EpochIterator.__init__", "self x")
KERAS_SAVERS = [
    *_all("keras.src.saving.saving_lib", "save_model save_weights_only"),
    Name("keras.src.legacy.saving.legacy_h5_format:save_model_to_hdf5", "model filepath"),
]
KERAS_MAKEDIRS = Name("keras.src.utils.file_utils:makedirs", "path")
KERAS_OPEN_FILE = Name("keras.src.utils.file_utils:File", "path mode")
(INITIAL_EPOCH,) = _in_code("keras:Model", "_initial_epoch", since=(3, 1))
KERAS_SHARING = _sharing(
    "keras",
    [
        *(MAKE_EPOCH_ITERATOR, *KERAS_SAVERS, KERAS_MAKEDIRS, KERAS_OPEN_FILE),
        *_all("keras", "Model.compile layers.Layer.__setattr__"),
    ],
    [
        INITIAL_EPOCH,
        *_in_code(
            "keras.src.trainers.epoch_iterator:EpochIterator", "data_adapter steps_per_epoch _num_batches"
        ),
        *_all("keras.src.trainers.data_adapters.data_adapter:DataAdapter", "get_tf_dataset num_batches"),
        *_in_code("keras:callbacks.EarlyStopping", "monitor_op _set_monitor_op"),
        *_in_code("keras:optimizers.Optimizer", "built"),
    ],
)
KERAS_TIMING = _timing("keras", _in_code("keras:Model", "_loss_tracker compiled"))

GET_DATA_HANDLER = Name("tf_keras.src.engine.data_adapter:get_data_handler")
LOAD_PROGRESS = Name("tf_keras:Model._maybe_load_initial_counters_from_ckpt")
TF_KERAS_SAVERS = _all("tf_keras", "Model.save Model.save_weights models.save_model")
TF_KERAS_SHARING = _sharing(
    "tf_keras",
    [GET_DATA_HANDLER, LOAD_PROGRESS, *TF_KERAS_SAVERS],
    [
        *_in_code("tf_keras.src.engine.data_adapter:DataHandler", "_dataset _inferred_steps _infer_steps"),
        *_in_code("tf_keras:Model", "_training_state _steps_per_execution"),
        *_in_code("tf_keras:Model", "_train_counter _test_counter _predict_counter"),
        *_in_code("tf_keras:optimizers.Optimizer", "_learning_rate _built"),
    ],
)
TF_KERAS_TIMING = _timing(
    "tf_keras", _in_code("tf_keras.src.engine.compile_utils:LossesContainer", "_total_loss_mean")
)

# These three are installed when a call of Keras's first needs them, and the last two only for that moment.

KERAS_VALUE, MODEL_STRATEGY, OPTIMIZER_STRATEGY = (
    *_in_code("keras.src.backend:Variable", "_value"),
    *_in_code("keras:Model", "_distribute_strategy"),
    *_in_code("keras:optimizers.Optimizer", "_distribution_strategy"),
)
REPLICAS_IN_SYNC = Name("tensorflow:distribute.MultiWorkerMirroredStrategy.num_replicas_in_sync")
PLAIN_VIEW = Feature(
    "results",
    "a Keras 3 model that was made under a strategy cannot be shared",
    [KERAS_VALUE, MODEL_STRATEGY, OPTIMIZER_STRATEGY, REPLICAS_IN_SYNC],
    _all("tensorflow:Graph", "_distribution_strategy_stack _variable_creator_stack"),
)
SEEDED_SHUFFLES = Feature(
    "results", "arrays are not shuffled alike", _all("tensorflow", "random.shuffle compat.v2.random.shuffle")
)
FUSED_UPDATES = Feature("timing", "updates are not fused", [Name("keras:optimizers.Optimizer.update_step")])

# The model library.

OPTIMIZATION_BARRIER = Name("tensorflow.compiler.tf2xla.python.xla:optimization_barrier")
HAS_ONEDNN = Name(f"{_TF}.util._pywrap_util_port:IsMklEnabled")
RECURRENT = Feature(
    "results", "recurrent layers cannot be imported", uses=[OPTIMIZATION_BARRIER, HAS_ONEDNN, IS_RECORDING]
)
BUILD_META_GRAPH = Name(f"{_TF}.saved_model.save:_build_meta_graph")
ADD_META_GRAPH = Name(
    f"{_TF}.saved_model.builder_impl:_SavedModelBuilder._tag_and_add_meta_graph", "self meta_graph_def"
)
PORTABLE_EXPORT = Feature(
    "results", "a SavedModel of a placed model will need its cluster", [BUILD_META_GRAPH, ADD_META_GRAPH]
)
DEFERRED_INITIALIZE = Name("keras:Variable._deferred_initialize", "self")
UPDATE_VARIABLES = Name("keras:optimizers.Optimizer._backend_update_step", "self grads trainable_variables")
PLACED_LAYERS = Feature(
    "results",
    "a layer's variables cannot be put on a device",
    [UPDATE_VARIABLES, Name("keras:optimizers.Optimizer.add_variable_from_reference")],
    [DEFERRED_INITIALIZE],
)

FEATURES = {name: value for name, value in list(globals().items()) if isinstance(value, Feature)}
