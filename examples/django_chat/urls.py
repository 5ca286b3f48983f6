from django.urls import path
from django.views.static import serve

from examples.chat import files
from examples.django_chat import views

urlpatterns = [
    path("", views.index),
    path("history", views.history),
    path("chat", views.chat),
    path("stop", views.stop),
    path("reset", views.reset),
    path("static/<path:path>", serve, {"document_root": files.STATIC}),  # in production, your web server's job
]
