version: 1
model: ../wheel/mediapipe/modules/face_detection/face_detection_short_range.tflite
inputs:
  input:
    image: {format: nv12, width: 640, height: 480}
    fit: letterbox
    fill: 0
    mean: 127.5
    std: 127.5
outputs:
  faces: {decode: blazeface}
