"""Stages: the tasks that workers run, and the order to run them in.

A task is a function of a `Job` and an item. It reads the source and scratch itself and leaves its result in a file, so
it is safe to run twice, and no pixel passes through the scheduler.
"""
