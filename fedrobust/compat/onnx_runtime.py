"""ONNX Runtime, with its telemetry off."""

from typing import Any

from fedrobust.compat import offline


def session(graph: bytes, threads: int) -> Any:
    """On the CPU. A graph that comes as bytes can name no other file."""
    offline.switch_off()  # its own switch comes too late: by then it has queued an event, and stored a device's id
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # where the calling program started it before
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Waiting threads would take the cores from the search that follows.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
