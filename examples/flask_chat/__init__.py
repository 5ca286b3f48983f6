"""A chat on Flask. From the project's root: flask --app examples.flask_chat.app run"""
