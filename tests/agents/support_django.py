import json
import os
import time

from django.conf import settings
from django.contrib import auth
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from psycopg.conninfo import conninfo_to_dict

import tine

# isort: split
import support_shared as shared

address = conninfo_to_dict(os.environ["DATABASE"])
database = {"ENGINE": "django.db.backends.postgresql", "NAME": address.pop("dbname"), "CONN_MAX_AGE": 60}
settings.configure(
    ALLOWED_HOSTS=["*"],
    DATABASES={"default": database | {"OPTIONS": address, "CONN_HEALTH_CHECKS": True}},
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions"],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
    ROOT_URLCONF=__name__,
    SECRET_KEY=shared.SIGNING_KEY,
)
app = tine.WSGIMiddleware(get_wsgi_application(), name="support", exclude=["/health", "/sign-in/*"])


def query(sql, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters)
        return cursor.fetchall() if cursor.description else None


def sign_in(request, user):
    auth.login(request, auth.get_user_model().objects.get_or_create(username=user)[0])
    return HttpResponse()


def chat(request, session):
    if not request.user.is_authenticated:
        return HttpResponse(status=401)
    user, text = request.user.username, json.loads(request.body)["text"]
    tine.identify(session=session, user=user)

    def events():
        query("insert into said values (%s, 'user', %s, %s)", session, text, time.time())
        rows, said = query("select role, content from said where session = %s order by at", session), []
        for word in shared.words(user, [{"role": role, "content": content} for role, content in rows]):
            said.append(word)
            yield f"data: {word}\n\n"
        query("insert into said values (%s, 'assistant', %s, %s)", session, "".join(said), time.time())

    return StreamingHttpResponse(events(), content_type="text/event-stream")


urlpatterns = [
    path("health", lambda request: HttpResponse(query("select 1"))),
    path("sign-in/<user>", sign_in),
    path("chat/<session>", chat),
]
