# The defaults of `fedrobust audit detector`. Your own file needs only the keys that it changes.
images: 200
shifts:
  images: 24
adversarial:
  images: 6
  norms: [linf, l2]
  linf: [1/255, 4/255, 16/255]
  l2: [0.5, 2, 8]
  attacks: [momentum, apgd, bpda, square, transfer]
  steps: 30
  restarts: 1
  queries: 20
explanations:
  images: 2
  methods: [anomaly_map, grad_cam, integrated_gradients]
  names: [gaussian_blur, brightness]
  severities: [1]
