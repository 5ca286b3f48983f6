from django.urls import path
from django.views.static import serve

from examples.chat import files
from examples.django_chat import views

urlpatterns = [
    path("", views.index),
    path("chats", views.chats),
    path("chats/<uuid:id>/history", views.history),
    path("chats/<uuid:id>/send", views.send),
    path("chats/<uuid:id>/live", views.live),
    path("chats/<uuid:id>/stop", views.stop),
    path("chats/<uuid:id>/delete", views.delete),
    path("static/<path:path>", serve, {"document_root": files.STATIC}),  # in production, your web server's job
]
