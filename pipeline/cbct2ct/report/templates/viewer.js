// Three planes through one point. Places are the patient's LPS millimetres, and a layer's indices are (z, y, x).
(async () => {
  "use strict";
  const root = document.getElementById("viewer"), control = name => document.getElementById(name);
  const scene = JSON.parse(control("scene").textContent), [low, high] = scene.box_mm;
  const AIR = -1000, DIFFERENCE_HU = 400, CHANGE_SHARE = 0.1, SQUARE_PIXELS = 48, MOST_ZOOM = 16;
  const WASH = [[0, 0, 255], [0, 200, 255], [0, 220, 0], [255, 255, 0], [255, 0, 0]];
  const SIGNED = [[20, 90, 220], [255, 255, 255], [220, 30, 30]];
  const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
  const applied = (matrix, [a, b, c]) => matrix.map(row => row[0] * a + row[1] * b + row[2] * c + row[3]);
  const signed = (value, digits) => (value < 0 ? "" : "+") + value.toFixed(digits);

  // Undoes `_packed` in viewer.py.
  async function unpacked(text) {
    const binary = atob(text), packed = new Uint8Array(binary.length);
    for (let i = 0; i < binary.length; i++) packed[i] = binary.charCodeAt(i);
    const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
    const bytes = new Uint8Array(await new Response(stream).arrayBuffer()), numbers = new Int16Array(bytes.length / 2);
    for (let i = 0, last = 0; i < numbers.length; i++) {
      const step = bytes[i] | bytes[numbers.length + i] << 8;
      numbers[i] = last + (step >> 1 ^ -(step & 1));
      last = numbers[i];
    }
    return numbers;
  }
  for (const part of [...scene.layers, ...scene.outlines]) part.data = await unpacked(part.data);
  const [scans, doses, [doubt]] = ["scan", "dose", "doubt"].map(kind => scene.layers.filter(one => one.kind === kind));
  const [changed, planned] = [doses.at(-2), doses.at(-1)], slices = scans[0];
  for (const dose of doses) dose.highestGy = dose.step * dose.data.reduce((a, b) => Math.max(a, b), 1);
  // The two doses that are compared share their colours.
  const topGy = () => (dose => dose === changed ? planned : dose ?? planned)(doses[control("dose").value]).highestGy;
  const stepsMm = slices.to_mm.map(row => Math.max(...row.slice(0, 3).map(Math.abs)));

  for (const outline of scene.outlines) {
    const planes = new Map(), half = outline.data.length / 2;
    let first = 0;
    outline.counts.forEach((count, number) => {
      const coordinate = (n, axis) => low[axis] + outline.data[axis * half + first + n] * scene.contour_step_mm;
      const z = outline.planes_mm[number], points = Array.from({length: count}, (_, n) => [coordinate(n, 0), coordinate(n, 1)]);
      planes.set(z, [...planes.get(z) ?? [], points]);
      first += count;
    });
    outline.planes = [...planes].sort((a, b) => a[0] - b[0]);
    const gaps = outline.planes.slice(1).map(([z], n) => z - outline.planes[n][0]).sort((a, b) => a - b);
    outline.slabMm = gaps[gaps.length >> 1] ?? stepsMm[2];
  }

  function nearest({shape: [depth, height, width], data, step}, z, y, x) {
    z = Math.round(z), y = Math.round(y), x = Math.round(x);
    return z < 0 || y < 0 || x < 0 || z >= depth || y >= height || x >= width ? NaN : data[(z * height + y) * width + x] * step;
  }

  function linear(layer, z, y, x) {
    const depth = layer.shape[0], height = layer.shape[1], width = layer.shape[2], data = layer.data;
    if (!(z >= -0.5 && y >= -0.5 && x >= -0.5 && z < depth - 0.5 && y < height - 0.5 && x < width - 0.5)) return NaN;
    z = clamp(z, 0, depth - 1), y = clamp(y, 0, height - 1), x = clamp(x, 0, width - 1);
    const at = ((z | 0) * height + (y | 0)) * width + (x | 0), fz = z - (z | 0), fy = y - (y | 0), fx = x - (x | 0);
    const dz = fz ? height * width : 0, dy = fy ? width : 0, dx = fx ? 1 : 0;
    const row = n => data[n] + (data[n + dx] - data[n]) * fx, plane = n => row(n) * (1 - fy) + row(n + dy) * fy;
    return (plane(at) * (1 - fz) + plane(at + dz) * fz) * layer.step;
  }

  // Each view's axis to the right, its axis downwards with that one's sign, and the letters at its four edges.
  const PLANES = {axial: [0, 1, 1, "RLAP"], coronal: [0, 2, -1, "RLHF"], sagittal: [1, 2, -1, "APHF"]};
  const views = Object.entries(PLANES).map(([name, [across, down, sign, letters]]) =>
    ({name, across, down, sign, letters, through: 3 - across - down, canvas: control(name)}));
  const state = {};

  function moveTo(point) {
    const index = applied(slices.to_index, point).map((at, axis) => clamp(Math.round(at), 0, slices.shape[axis] - 1));
    state.point = applied(slices.to_mm, index);
  }

  function reset() {
    Object.assign(state, {zoom: 1, middle: low.map((mm, axis) => (mm + high[axis]) / 2)});
    moveTo(scene.centre_mm);
  }

  function pixelMm({across, down, canvas}) {
    return Math.max((high[across] - low[across]) / canvas.width, (high[down] - low[down]) / canvas.height) / state.zoom;
  }

  function placeAt(view, x, y) {
    const place = [...state.point], mm = pixelMm(view);
    place[view.across] = state.middle[view.across] + (x - view.canvas.width / 2) * mm;
    place[view.down] = state.middle[view.down] + (y - view.canvas.height / 2) * mm * view.sign;
    return place;
  }

  function pixelOf(view, acrossMm, downMm) {
    const mm = pixelMm(view), {width, height} = view.canvas;
    return [width / 2 + (acrossMm - state.middle[view.across]) / mm, height / 2 + (downMm - state.middle[view.down]) / mm * view.sign];
  }

  function cut(view, layer, sample = linear) {
    const {width, height} = view.canvas, values = new Float32Array(width * height);
    const [start, right, below] = [[0.5, 0.5], [1.5, 0.5], [0.5, 1.5]].map(at => applied(layer.to_index, placeAt(view, ...at)));
    const [[xz, xy, xx], [yz, yy, yx]] = [right, below].map(end => end.map((at, axis) => at - start[axis]));
    for (let y = 0, n = 0; y < height; y++) {
      for (let x = 0; x < width; x++) {
        values[n++] = sample(layer, start[0] + x * xz + y * yz, start[1] + x * xy + y * yy, start[2] + x * xx + y * yx);
      }
    }
    return values;
  }

  function palette(stops) {
    return Array.from({length: 256}, (_, n) => {
      const at = n / 255 * (stops.length - 1), below = Math.min(at | 0, stops.length - 2);
      return stops[below].map((value, channel) => value + (stops[below + 1][channel] - value) * (at - below));
    });
  }
  const [wash, difference] = [WASH, SIGNED].map(palette), colourAt = (colours, share) => colours[Math.round(255 * clamp(share, 0, 1))];

  function tint(pixels, n, colour, share) {
    for (let channel = 0; channel < 3; channel++) pixels[4 * n + channel] += (colour[channel] - pixels[4 * n + channel]) * share;
  }

  function paintScans(view, pixels) {
    const {width, height} = view.canvas, mode = control("mode").value, mix = control("mix").valueAsNumber;
    const first = cut(view, scans[control("image").value]), second = mode === "off" ? first : cut(view, scans[control("other").value]);
    const level = control("level").valueAsNumber || 0, span = Math.max(control("width").valueAsNumber || 1, 1);
    const grey = hu => clamp(((hu === hu ? hu : AIR) - level) / span + 0.5, 0, 1) * 255;
    pixels.fill(255);
    for (let n = 0; n < width * height; n++) {
      const x = n % width, y = n / width | 0;
      const share = mode === "blend" ? mix : mode === "split" ? +(x >= mix * width) : (x / SQUARE_PIXELS ^ y / SQUARE_PIXELS) & 1;
      pixels[4 * n] = pixels[4 * n + 1] = pixels[4 * n + 2] = grey(first[n]) * (1 - share) + grey(second[n]) * share;
      if (mode === "difference") {
        const hu = first[n] - second[n];
        tint(pixels, n, hu === hu ? colourAt(difference, 0.5 + hu / DIFFERENCE_HU / 2) : [0, 0, 0], 1);
      }
    }
  }

  function paintDose(view, pixels) {
    const chosen = control("dose").value, width = view.canvas.width;
    if (chosen === "none") return;
    const highestGy = topGy();
    const gy = cut(view, chosen === "change" ? changed : doses[chosen]), leastGy = control("least").valueAsNumber * highestGy;
    if (chosen === "change") {
      cut(view, planned).forEach((was, n) => {
        const share = (gy[n] - was) / (CHANGE_SHARE * highestGy);
        if (share) tint(pixels, n, share > 0 ? SIGNED[2] : SIGNED[0], 0.8 * Math.min(Math.abs(share), 1));
      });
      return;
    }
    const band = n => Math.floor(10 * gy[n] / highestGy);
    gy.forEach((value, n) => {
      const isLine = band(n) > band(n - 1) || band(n) > band(n + 1) || band(n) > band(n - width) || band(n) > band(n + width);
      if (value >= leastGy && value > 0) tint(pixels, n, colourAt(wash, value / highestGy), isLine ? 0.6 : 0.28);
    });
  }

  // Where a plane's contours cross the view, in order: each two bound a stretch inside the structure.
  function crossings(view, contours) {
    const found = [], at = state.point[view.through];
    for (const points of contours) {
      points.forEach((to, n) => {
        const from = points.at(n - 1), before = from[view.through] - at, after = to[view.through] - at;
        if (before < 0 !== after < 0) found.push(from[view.across] + (to[view.across] - from[view.across]) * before / (before - after));
      });
    }
    return found.sort((a, b) => a - b);
  }

  function trace(view, context, {planes, slabMm}) {
    const line = points => points.forEach((point, n) => context[n ? "lineTo" : "moveTo"](...pixelOf(view, ...point)));
    if (view.name === "axial") {
      const [z, contours] = planes.reduce((a, b) => Math.abs(a[0] - state.point[2]) <= Math.abs(b[0] - state.point[2]) ? a : b);
      if (Math.abs(z - state.point[2]) < 0.51 * slabMm) contours.forEach(points => line([...points, points[0]]));
      return;
    }
    // Two slabs that touch share a border only where just one of them is.
    const border = (ends, z) => ends.sort((a, b) => a - b).forEach((mm, n) => n % 2 && line([[ends[n - 1], z], [mm, z]]));
    const ends = planes.map(([, contours]) => crossings(view, contours));
    planes.forEach(([z], n) => {
      const touches = other => planes[other] && Math.abs(planes[other][0] - z) < 1.5 * slabMm;
      const [below, above] = [-1, 1].map(way => touches(n + way) ? (planes[n + way][0] + z) / 2 : z + way * slabMm / 2);
      ends[n].forEach(mm => line([[mm, below], [mm, above]]));
      border([...ends[n], ...touches(n - 1) ? ends[n - 1] : []], below);
      if (!touches(n + 1)) border([...ends[n]], above);
    });
  }

  function annotate(view, context) {
    const {width, height} = view.canvas, [x, y] = pixelOf(view, state.point[view.across], state.point[view.down]);
    Object.assign(context, {strokeStyle: "#7fd4ff", fillStyle: "#fff", lineWidth: 1, font: "13px sans-serif", textAlign: "center"});
    context.setLineDash([]);
    context.stroke(new Path2D(`M${x} 0v14M${x} ${height}v-14M0 ${y}h14M${width} ${y}h-14M${x - 9} ${y}h5m8 0h5M${x} ${y - 9}v5m0 8v5`));
    const write = (text, ...at) => (context.strokeText(text, ...at), context.fillText(text, ...at));
    Object.assign(context, {strokeStyle: "#000", lineWidth: 3});
    [[10, height / 2 - 8], [width - 10, height / 2 - 8], [width / 2 + 12, 14], [width / 2 + 12, height - 5]].forEach((at, n) => write(view.letters[n], ...at));
    context.textAlign = "left";
    write(`${"xyz"[view.through]} = ${state.point[view.through].toFixed(1)} mm`, 6, height - 6);
  }

  function draw(view) {
    const context = view.canvas.getContext("2d"), picture = context.createImageData(view.canvas.width, view.canvas.height);
    paintScans(view, picture.data);
    if (planned) paintDose(view, picture.data);
    if (doubt && control("doubt").checked) {
      cut(view, doubt, nearest).forEach((kind, n) => kind && tint(picture.data, n, scene.doubt_kinds[kind - 1][0], 0.65));
    }
    context.putImageData(picture, 0, 0);
    scene.outlines.forEach((outline, number) => {
      if (!control(`outline-${number}`).checked) return;
      Object.assign(context, {strokeStyle: outline.colour, lineWidth: 1.6});
      context.setLineDash(outline.dashed ? [3, 3] : []);
      context.beginPath();
      trace(view, context, outline);
      context.stroke();
    });
    annotate(view, context);
  }

  function describe() {
    const chosen = name => control(name).selectedOptions[0].text, mode = control("mode").value;
    const bar = (stops, from, to) => {
      const scale = Object.assign(document.createElement("span"), {className: "scale"});
      scale.style.background = `linear-gradient(to right, ${stops.map(stop => `rgb(${stop})`)})`;
      return [` ${from}`, scale, `${to}. `];
    };
    const parts = [chosen("image"), mode === "off" ? "" : `${mode === "difference" ? " less" : " and"} ${chosen("other")}`];
    parts.push(...mode === "difference" ? bar(SIGNED, -DIFFERENCE_HU, `+${DIFFERENCE_HU} HU`) : [`, level ${control("level").value}, width ${control("width").value} HU. `]);
    if (planned && control("dose").value !== "none") {
      const highestGy = topGy(), limit = (CHANGE_SHARE * highestGy).toFixed(1);
      parts.push(`${chosen("dose")}:`, ...control("dose").value === "change" ? bar(SIGNED, `-${limit}`, `+${limit} Gy`) : bar(WASH, 0, `${highestGy.toFixed(1)} Gy`));
    }
    control("caption").replaceChildren(...parts);
  }

  function readOut(place) {
    const show = (name, text) => control(name).textContent = text;
    const value = layer => (layer.kind === "dose" ? linear : nearest)(layer, ...applied(layer.to_index, place));
    show("place", place.map(mm => mm.toFixed(1)).join(", "));
    scene.layers.forEach((layer, number) => {
      const found = value(layer), words = {scan: () => `${found} HU`, dose: () => `${found.toFixed(2)} Gy`, doubt: () => scene.doubt_kinds[found - 1]?.[1] ?? "none"};
      show(`value-${number}`, found === found ? words[layer.kind]() : "–");
    });
    if (doses.length > 1) show("change", (gy => gy === gy ? `${signed(gy, 2)} Gy` : "–")(value(changed) - value(planned)));
  }

  // Many events can come between two frames, and only the last needs drawing.
  let isDue = false;
  function redraw() {
    if (isDue) return;
    isDue = true;
    root.setAttribute("aria-busy", "true");
    requestAnimationFrame(() => {
      isDue = false;
      views.forEach(draw);
      describe();
      root.setAttribute("aria-busy", "false");
    });
  }

  function zoom(factor, about) {
    const next = clamp(state.zoom * factor, 1, MOST_ZOOM);
    state.middle = state.middle.map((mm, axis) => about[axis] + (mm - about[axis]) * state.zoom / next);
    state.zoom = next;
  }

  for (const view of views) {
    const {canvas} = view, scale = () => canvas.width / canvas.getBoundingClientRect().width;
    const placeOf = ({clientX, clientY}) => {
      const box = canvas.getBoundingClientRect();
      return placeAt(view, (clientX - box.left) * scale(), (clientY - box.top) * scale());
    };
    const scroll = way => moveTo(state.point.map((mm, axis) => mm + (axis === view.through ? way * stepsMm[axis] : 0)));
    const drag = event => {
      if (event.buttons & 2) {
        control("width").value = Math.max(Math.round(control("width").valueAsNumber + 4 * event.movementX), 1);
        control("level").value = Math.round(control("level").valueAsNumber + 2 * event.movementY);
      } else if (event.buttons & 4 || event.buttons && event.shiftKey) {
        state.middle[view.across] -= event.movementX * scale() * pixelMm(view);
        state.middle[view.down] -= event.movementY * scale() * pixelMm(view) * view.sign;
      } else if (event.buttons) moveTo(placeOf(event));
      readOut(placeOf(event));
      if (event.buttons) redraw();
    };
    canvas.addEventListener("pointerdown", event => (canvas.setPointerCapture(event.pointerId), drag(event)));
    canvas.addEventListener("pointermove", drag);
    canvas.addEventListener("pointerleave", () => readOut(state.point));
    canvas.addEventListener("contextmenu", event => event.preventDefault());
    canvas.addEventListener("wheel", event => {
      event.preventDefault();
      if (event.ctrlKey) zoom(1.25 ** -Math.sign(event.deltaY), placeOf(event));
      else scroll(-Math.sign(event.deltaY));
      readOut(placeOf(event));
      redraw();
    }, {passive: false});
    canvas.addEventListener("keydown", event => {
      const way = {ArrowUp: 1, ArrowDown: -1, PageUp: 5, PageDown: -5}[event.key];
      if (!way) return;
      event.preventDefault();
      scroll(way);
      readOut(state.point);
      redraw();
    });
  }
  control("window").addEventListener("input", ({target}) => [control("level").value, control("width").value] = target.value.split(" "));
  const actions = {"zoom-in": () => zoom(1.5, state.point), "zoom-out": () => zoom(1 / 1.5, state.point), reset};
  for (const [name, act] of Object.entries(actions)) control(name).addEventListener("click", () => (act(), redraw()));
  root.addEventListener("input", redraw);
  reset();
  readOut(state.point);
  redraw();
})();
