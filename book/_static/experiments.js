// Swaps an experiment's stored frames as its controls move. It needs no kernel, server or network.
for (const experiment of document.querySelectorAll(".ac-experiment")) {
  const { baseUrl, frames, texts } = JSON.parse(experiment.dataset.experiment);
  const controls = [...experiment.querySelectorAll(".ac-control")];
  const images = [...experiment.querySelectorAll(".ac-panel img + img")];
  const prefetchedImages = []; // references keep the images in the memory cache

  const updateFrame = () => {
    let frameIndex = 0;
    controls.forEach((control, k) => {
      const input = control.querySelector("[type=range], :checked");
      frameIndex = frameIndex * texts[k].length + Number(input.value);
      if (input.type === "range") {
        control.querySelector(".ac-value").textContent = texts[k][input.value];
        input.setAttribute("aria-valuetext", texts[k][input.value]);
      }
    });
    const [filenames, caption] = frames[frameIndex];
    images.forEach((image, k) => (image.src = baseUrl + filenames[k]));
    experiment.querySelector(".ac-caption").textContent = caption;
  };
  experiment.addEventListener("input", updateFrame);
  window.addEventListener("pageshow", updateFrame); // Back restores the controls without an input event
  // Tab scrolls only the focused control into view, which can leave its figure off screen.
  experiment.addEventListener("focusin", ({ target, relatedTarget }) => {
    if (target.matches(":focus-visible") && !experiment.contains(relatedTarget)) {
      experiment.scrollIntoView({ block: "nearest", behavior: "instant" });
    }
  });

  const observer = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    for (const filename of new Set(frames.flatMap(([filenames]) => filenames))) {
      prefetchedImages.push(Object.assign(new Image(), { src: baseUrl + filename }));
    }
  }, { rootMargin: "600px" });
  observer.observe(experiment);
}

// A figure shows an error message while any of its images has failed to load.
for (const panels of document.querySelectorAll(".ac-panels")) {
  const message = Object.assign(document.createElement("p"), { className: "ac-error", role: "alert" });
  const updateMessage = () => {
    const hasFailed = [...panels.querySelectorAll("img")].some((image) => image.complete && !image.naturalWidth);
    message.textContent = hasFailed
      ? "This figure did not load. Check the connection and reload. A copy of the site needs its _frames directory."
      : "";
  };
  panels.before(message);
  for (const type of ["load", "error"]) panels.addEventListener(type, updateMessage, { capture: true });
  updateMessage();
}
