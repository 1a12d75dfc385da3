// The producer's side of the BullMQ example: runs a job and prints how it ended.
// Usage: queue.ts REDIS_URL add|rerun

import { setTimeout as sleep } from "node:timers/promises";
import { Queue } from "bullmq";

const [url = "", action] = process.argv.slice(2);
const jobId = "order-1042-shipped";
const queue = new Queue("texts", { connection: { url } });

if (action === "add") {
  const text = { From: "+15005550006", To: "+15005550001", Body: "Shipped" };
  await queue.add("text", text, { jobId, attempts: 3 });
} else {
  await (await queue.getJob(jobId))?.retry((await queue.getJobState(jobId)) as "failed");
}

let state: string;
do {
  await sleep(50);
  state = await queue.getJobState(jobId);
} while (state !== "completed" && state !== "failed");

const job = await queue.getJob(jobId);
const { returnvalue: sid, failedReason: reason, attemptsStarted: runs } = job ?? {};
console.log(JSON.stringify({ state, sid, reason, runs }));
await queue.close();
