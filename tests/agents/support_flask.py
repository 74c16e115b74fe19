import os
import time

import flask
from psycopg2.pool import ThreadedConnectionPool

import tine

# isort: split
import support_shared as shared


def create_app():
    app = flask.Flask(__name__)
    app.secret_key, pool = shared.SIGNING_KEY, ThreadedConnectionPool(1, 8, os.environ["DATABASE"])
    app.wsgi_app = tine.WSGIMiddleware(app.wsgi_app, name="support", exclude=["/health", "/sign-in/*"])

    def query(sql, *parameters):
        link = pool.getconn()
        with link, link.cursor() as cursor:
            cursor.execute(sql, parameters)
            rows = cursor.fetchall() if cursor.description else None
        pool.putconn(link)
        return rows

    @app.get("/health")
    def health():
        return str(query("select 1"))

    @app.get("/sign-in/<user>")
    def sign_in(user):
        flask.session["user"] = user
        return ""

    @app.post("/chat/<session>")
    def chat(session):
        user, text = flask.session.get("user") or flask.abort(401), flask.request.json["text"]
        tine.identify(session=session, user=user)

        def events():
            query("insert into said values (%s, 'user', %s, %s)", session, text, time.time())
            rows, said = query("select role, content from said where session = %s order by at", session), []
            for word in shared.words(user, [{"role": role, "content": content} for role, content in rows]):
                said.append(word)
                yield f"data: {word}\n\n"
            query("insert into said values (%s, 'assistant', %s, %s)", session, "".join(said), time.time())

        return flask.Response(events(), mimetype="text/event-stream")

    return app
