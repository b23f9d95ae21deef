"""The inside of a worker process: importing torch and a subject, and keeping trials apart."""
