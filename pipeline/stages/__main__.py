"""`python -m stageline.pipeline.stages KIND` prints the devices of that kind, as a line of JSON."""

import json
import sys

from stageline.pipeline.stages import backend
from stageline.proto.errors import ConfigError

try:
    answer = {"devices": backend(sys.argv[1]).probe(), "reason": ""}
except ConfigError as error:
    answer = {"devices": [], "reason": str(error)}
print(f"\n{json.dumps(answer)}")
