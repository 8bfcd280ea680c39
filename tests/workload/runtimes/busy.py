import json
import time

while time.process_time() < 5:
    json.loads(json.dumps([{"key": str(number)} for number in range(20000)]))
