"""Failures that are known, each with its cause and its cure."""

import re
from collections.abc import Sequence

from launcher.plan import Task
from launcher.text import listing

_TF1_NAMES = (
    "Session|InteractiveSession|placeholder|placeholder_with_default|get_variable|variable_scope|ConfigProto"
    "|global_variables_initializer|initialize_all_variables|app|flags|logging|layers|reset_default_graph"
    "|get_default_graph|random_normal|random_uniform|truncated_normal|set_random_seed|assign|RunOptions"
    "|RunMetadata|Server|Saver|Supervisor|replica_device_setter|MonitoredTrainingSession|\\w+Optimizer"
    "|rnn_cell|dynamic_rnn|disable_eager_execution|disable_v2_behavior|get_or_create_global_step"
)

# A pattern in the failure's text, and the advice; {0} is the pattern's first group.
TABLE = {
    r"no server at (\S+)": (
        "The script dials {0}, where the spec has no server. {servers} Use the address in $LAUNCH_TARGET "
        "or $TF_CONFIG, or give a server task that address in the spec."
    ),
    r"Cannot assign a device for operation|[Uu]nknown device|Could not satisfy (?:explicit )?device spec"
    r"|Unable to find a context_id|No worker known as|Could not find device": (
        "The script asks for a device that it cannot reach. The spec has: {devices}. Use one of these, or "
        "add the task to the spec. An eager script must first call tf.config.experimental_connect_to_cluster."
    ),
    r"Could not start gRPC server": (
        "The script starts a server on a port that is already held. {servers} If the script starts its own "
        "servers, give those jobs `run: script` in the spec; if not, remove its tf.distribute.Server."
    ),
    r"(?s)keras.*pass this dataset to\W+ClusterCoordinator\.create_per_worker_dataset": (
        "Keras 3's fit() does not work under ParameterServerStrategy. Remove the strategy, and use only "
        "workers and `data_parallel: true`. Or use Keras 2: install tf-keras, add "
        "`env: {{TF_USE_LEGACY_KERAS: 1}}` to the spec, and change any `import keras` to "
        "`import tf_keras as keras`, since that variable only changes `tf.keras`."
    ),
    r"Could not find callback with key=pyfunc|No OpKernel was registered to support Op '(?:Eager)?PyFunc'": (
        "py_function and from_generator call Python in the script's own process, so they cannot run on "
        "another task. Use TensorFlow ops, or compute the values in the script and feed them."
    ),
    r"TensorArray.*already been (?:written|read)": (
        "Each element of a TensorArray is written once, and by default read once. To overwrite values, keep "
        "them in a variable, or carry a tensor through tf.while_loop, as jobs/array_arithmetic.py does."
    ),
    r"(?:larger than|exceeds the) 2GB|maximum protobuf size|Check failed: serializer_\(msg_\)"
    r"|Cannot parse tensor from proto": (
        "No tensor over 2 GiB can be fed, fetched, stored in a graph or sent between tasks. "
        "Split it with tf.split, or make it on the task that uses it."
    ),
    r"has no attribute 'contrib'|No module named 'tensorflow\.contrib'|cannot import name 'contrib'": (
        "tf.contrib went with TensorFlow 1, and tf.compat.v1 does not have it. For its RNN cells and "
        "seq2seq, use tf.keras.layers or launcher.recurrent."
    ),
    r"has no attribute 'estimator'|No module named 'tensorflow(?:\.python\.|[._])estimator'"
    r"|cannot import name 'estimator' from 'tensorflow": (
        "tf.estimator was removed in TensorFlow 2.16, and tf.compat.v1 does not have it. Port the model to "
        "Keras, whose fit runs on several workers with `data_parallel: true`."
    ),
    rf"module 'tensorflow[\w.]*' has no attribute '({_TF1_NAMES})'": (
        "{0} is a TensorFlow 1 name. Begin the script with `import tensorflow.compat.v1 as tf` and "
        "`tf.disable_v2_behavior()`."
    ),
    r"Iterating over a symbolic `?tf.Tensor|iterating over `tf.Tensor` is not allowed": (
        "In a graph, a tensor has no values for Python to loop over. Use tf.unstack for a fixed length, "
        "or tf.map_fn, tf.scan or tf.while_loop."
    ),
    r"BrokenPipeError": "Whatever read the job's output, such as `head`, closed it early.",
    r"No space left on device": "A disk is full. Free some space, or move the run with --out DIR.",
    r"killed by SIGKILL": (
        "A person, a scheduler or the kernel killed it. If `dmesg` shows that memory ran out, use fewer "
        "tasks on this host, or smaller tensors."
    ),
}
# A traceback's source lines, and the earlier errors that TensorFlow appends to each new one.
_NO_EVIDENCE = re.compile(
    r"^    .*\n|^Recent warning and error logs:(?s:.*?)(?=^During handl|^The above|\Z)", re.MULTILINE
)


def diagnose(text: str, planned: Sequence[Task], addresses: Sequence[str]) -> str | None:
    """`addresses` are those of the tasks that run a server."""
    text = _NO_EVIDENCE.sub("", text)
    for pattern, advice in TABLE.items():
        if match := re.search(pattern, text):
            return advice.format(
                *match.groups(),
                devices=listing([task.name for task in planned if task.job], 16),
                servers=f"Its servers are at {listing(addresses)}." if addresses else "No task is a server.",
            )
    return None
