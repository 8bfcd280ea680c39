"""A Flask service that renders, parses and signs, as real ones do."""

import json

from flask import Flask, jsonify, render_template_string, request, session, url_for

app = Flask(__name__)
app.secret_key = "of a test"
PAGE = "<ul>{% for item in items %}<li><a href='{{ item.link }}'>{{ item.name | title }}</a>{% endfor %}</ul>"


@app.route("/items/<int:count>")
def items(count: int) -> object:
    session["seen"] = session.get("seen", 0) + 1
    found = [{"name": f"item {number}", "link": url_for("items", count=number)} for number in range(count)]
    if "json" in request.args:
        return jsonify(json.loads(json.dumps(found)))
    return render_template_string(PAGE, items=found)
