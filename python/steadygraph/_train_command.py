"""Where the extension's `steadygraph train` calls Python, for a Gymnasium environment."""

import importlib.util
import json
import traceback

from steadygraph._errors import Error, summary


def run(arguments: str) -> tuple[str | None, str]:
    """Gives no kind and the report as JSON, or a failure's kind and message."""
    if importlib.util.find_spec("gymnasium") is None:
        return "InvalidArgument", "this environment needs Gymnasium: pip install gymnasium"
    from steadygraph.agents._command import train

    try:
        return None, json.dumps(train(json.loads(arguments)))
    except Error as cause:
        return cause.kind, str(cause)
    except Exception as cause:
        # Gymnasium's own errors say what to install, and their tracebacks would bury that.
        if type(cause).__module__ == "gymnasium.error":
            return "InvalidArgument", str(cause)
        traceback.print_exc()
        return "InvalidInput", summary(cause)
