"""Lossy codecs for columns of camera images, which are called frames.

A segment stores each frame as a row of bytes, its *packet*. A *keyframe* can be decoded by itself.
A *group of pictures* (GOP) is a keyframe and the frames after it, each of which can only be decoded
after those before it. With JPEG, every frame is a keyframe.
"""
