// Sends one text for each job on the `texts` queue, however often the job runs.
//
//   await queue.add("text", { From, To, Body }, {
//     jobId: "order-1042-shipped",
//     attempts: 5,
//     backoff: { type: "exponential", delay: 5000 },
//   });

import { DelayedError, type Job, UnrecoverableError, Worker } from "bullmq";

type Text = { From: string; To: string; Body: string };

const {
  SEAWALL_URL = "http://127.0.0.1:7410",
  REDIS_URL = "redis://127.0.0.1:6379",
  TWILIO_ACCOUNT_SID: account,
  TWILIO_AUTH_TOKEN: authToken,
} = process.env;
if (!account || !authToken) throw new Error("Set TWILIO_ACCOUNT_SID and TWILIO_AUTH_TOKEN.");

/** Resolves to the message's SID. */
async function sendText(job: Job<Text>, lock?: string): Promise<string> {
  // Plain fetch, because Twilio's SDK takes no header for one call and its errors carry none.
  const url = `${SEAWALL_URL}/twilio/2010-04-01/Accounts/${account}/Messages.json`;
  const answer = await fetch(url, {
    method: "POST",
    headers: {
      authorization: `Basic ${btoa(`${account}:${authToken}`)}`,
      // A job that runs again gets the answer to its first run. Ids repeat between queues.
      "idempotency-key": encodeURIComponent(`${job.queueName}/${job.id}`),
    },
    body: new URLSearchParams(job.data),
  });
  const body = await answer.text();
  if (answer.ok) return JSON.parse(body).sid;

  if (answer.headers.get("seawall-outcome") === "unknown") {
    throw new UnrecoverableError(
      `The text may have been sent; see \`seawall unknown show ${job.queueName}/${job.id}\`: ${body}`,
    );
  }
  if (["permanent", "business"].includes(answer.headers.get("seawall-class") ?? "")) {
    throw new UnrecoverableError(`The text cannot be sent: ${body}`);
  }
  const seconds = Number(answer.headers.get("retry-after"));
  if (seconds > 0) {
    // Waiting as asked uses up none of the job's attempts.
    await job.moveToDelayed(Date.now() + seconds * 1000, lock);
    throw new DelayedError();
  }
  throw new Error(`The text was not sent: ${body}`);
}

const worker = new Worker("texts", sendText, { connection: { url: REDIS_URL }, concurrency: 20 });
worker.on("error", console.error);
process.once("SIGTERM", () => worker.close());
