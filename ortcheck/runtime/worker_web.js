// Runs trials in onnxruntime-web under Node. It speaks the protocol that docs/internals/worker-protocol.md describes.
//
// Usage: node worker_web.js START_METHOD PACKAGE_FOLDER
//
// This process only supervises. A child process runs the trials. Starting one takes half a second, so it is reused
// until a trial fails, which may leave the WebAssembly module in any state.
"use strict";
const { fork } = require("child_process");
const fs = require("fs");
const path = require("path");
const readline = require("readline");

const [, , role, packageFolder] = process.argv;
const LEVELS = { disable: "disabled", basic: "basic", extended: "extended", layout: "layout", all: "all" };
const FIRST_MINOR_WITH_LAYOUT = 23;
const ALIGNMENT = 64;
// For each tensor type: numpy's name for it, and the typed array that holds it.
const TYPES = {
  bool: ["|b1", Uint8Array],
  int8: ["|i1", Int8Array],
  uint8: ["|u1", Uint8Array],
  int16: ["<i2", Int16Array],
  uint16: ["<u2", Uint16Array],
  int32: ["<i4", Int32Array],
  uint32: ["<u4", Uint32Array],
  int64: ["<i8", BigInt64Array],
  uint64: ["<u8", BigUint64Array],
  float16: ["<f2", globalThis.Float16Array ?? Uint16Array],
  float32: ["<f4", Float32Array],
  float64: ["<f8", Float64Array],
};

/** Answer requests from standard input until it closes. */
async function supervise() {
  const { version } = JSON.parse(fs.readFileSync(path.join(packageFolder, "package.json")));
  const hasLayout = Number(version.split(".")[1]) >= FIRST_MINOR_WITH_LAYOUT;
  const levels = Object.keys(LEVELS).filter((level) => hasLayout || level !== "layout");
  console.log(JSON.stringify({ version, levels, machine: "wasm32", features: [] }));

  let child = startChild();
  const requests = readline.createInterface({ input: process.stdin });
  requests.on("close", () => {
    child.kill("SIGKILL");
    process.exit(0);
  });
  for await (const line of requests) {
    const events = await eventsOf(child, JSON.parse(line));
    if (events.some((event) => event.failure)) {
      child.kill("SIGKILL");
      child = startChild();
    }
    console.log(JSON.stringify(events));
  }
}

function startChild() {
  return fork(__filename, ["child", packageFolder], { stdio: ["ignore", "ignore", "ignore", "ipc"] });
}

/** Send a request to the child, and return its events. The last is a failure if the child dies or times out. */
function eventsOf(child, request) {
  return new Promise((resolve) => {
    const events = [];
    const finish = (...last) => {
      clearTimeout(timer);
      child.removeAllListeners("message").removeAllListeners("exit");
      resolve([...events, ...last]);
    };
    const hang = { failure: "hang", message: `no answer within ${request.timeout} s`, waited: request.timeout };
    const timer = setTimeout(() => finish(hang), 1000 * request.timeout);
    child.on("exit", (status, signal) => {
      const failure = signal === "SIGKILL" ? "killed" : "crash";
      finish({ failure, message: `the process died with ${signal ?? `exit status ${status}`}` });
    });
    child.on("message", (event) => {
      if (event === "done") return finish();
      events.push(event);
      timer.refresh();
    });
    child.send(request, () => {}); // if the child is gone, its exit is reported instead
  });
}

/** Run one trial for each request from the supervisor. */
function serveTrials() {
  let log = null;
  // The library prints its log through these functions, and keeps references to them when it loads.
  const record = (text) => log && fs.appendFileSync(log, `${text}\n`);
  console.log = console.warn = console.error = record;
  const writeSync = fs.writeSync;
  fs.writeSync = (file, text, ...rest) => (file === 1 || file === 2 ? record(text) : writeSync(file, text, ...rest));

  const ort = require(packageFolder);
  ort.env.wasm.numThreads = 1;
  const send = (event) => new Promise((resolve) => process.send(event, resolve));
  process.on("disconnect", () => process.exit(0));
  process.on("message", async (request) => {
    try {
      log = `${request.scratch}.log`;
      const start = performance.now();
      const session = await openSession(ort, request);
      log = null;
      await send({ seconds: (performance.now() - start) / 1000, assigned: [] });
      for (const [number, inputs] of request.samples.entries()) {
        const event = await runSample(ort, session, inputs, `${request.scratch}.${number}`).catch(failure);
        await send(event);
        if (event.failure === "crash") break;
      }
      await session.release().catch(() => {});
    } catch (error) {
      await send(failure(error));
    }
    await send("done");
  });
}

function openSession(ort, request) {
  const model = fs.readFileSync(request.model);
  const extra = { ...request.config };
  if (request.disabled.length) extra["optimization.disable_specified_optimizers"] = request.disabled.join(";");
  return ort.InferenceSession.create(model, {
    executionProviders: ["wasm"],
    graphOptimizationLevel: LEVELS[request.level],
    enableMemPattern: request.mem_pattern,
    enableCpuMemArena: request.arena,
    logSeverityLevel: request.log_level ?? 2,
    externalData: externalData(model, path.dirname(request.model)),
    extra,
  });
}

/** Return the files that hold a model's external weights. The WebAssembly build cannot open files itself. */
function externalData(model, folder) {
  const key = Buffer.from("\x0a\x08location\x12"); // the start of the entry in TensorProto.external_data
  const names = new Set();
  for (let at = model.indexOf(key); at >= 0; at = model.indexOf(key, at + 1)) {
    let start = at + key.length;
    let length = model[start] & 127;
    if (model[start++] > 127) length += 128 * model[start++];
    names.add(model.toString("utf8", start, start + length));
  }
  const files = [...names].filter((name) => fs.existsSync(path.join(folder, name)));
  return files.map((name) => ({ path: name, data: fs.readFileSync(path.join(folder, name)) }));
}

async function runSample(ort, session, inputs, outputPath) {
  const bytes = fs.readFileSync(inputs.path);
  const feeds = {};
  for (const name of session.inputNames) {
    if (name in inputs.values) feeds[name] = readTensor(ort, inputs.values[name], bytes);
  }
  const start = performance.now();
  const outputs = await session.run(feeds);
  return { seconds: (performance.now() - start) / 1000, ...writeTensors(outputs, outputPath) };
}

/** Build a tensor from its entry in the index that `worker_values.py` writes. */
function readTensor(ort, entry, bytes) {
  if (entry?.strings) return new ort.Tensor("string", entry.strings, entry.shape);
  const type = Object.keys(TYPES).find((name) => TYPES[name][0] === entry?.dtype);
  if (!type) throw new Error("the JavaScript API takes only tensors as inputs");
  const TypedArray = TYPES[type][1];
  const length = entry.shape.reduce((product, size) => product * size, TypedArray.BYTES_PER_ELEMENT);
  const copy = new Uint8Array(bytes.subarray(entry.offset, entry.offset + length));
  return new ort.Tensor(type, new TypedArray(copy.buffer), entry.shape);
}

/** Write tensors to a file, and return the index that `worker_values.py` reads. */
function writeTensors(tensors, file) {
  const values = {};
  const chunks = [];
  let offset = 0;
  for (const [name, { type, dims, data }] of Object.entries(tensors)) {
    if (type === "string") {
      values[name] = { shape: dims, strings: data };
      continue;
    }
    values[name] = { shape: dims, dtype: TYPES[type][0], offset };
    const padding = Buffer.alloc(ALIGNMENT - (data.byteLength % ALIGNMENT));
    chunks.push(Buffer.from(data.buffer, data.byteOffset, data.byteLength), padding);
    offset += data.byteLength + padding.length;
  }
  fs.writeFileSync(file, Buffer.concat(chunks));
  return { path: file, values };
}

function failure(error) {
  // Older releases throw the address of a C++ exception.
  const message = error instanceof Error ? error.message : "an exception without a message";
  if (error?.code === "ENOSPC") return { failure: "disk", message };
  return { failure: error instanceof WebAssembly.RuntimeError ? "crash" : "error", message };
}

if (role === "child") serveTrials();
else supervise();
