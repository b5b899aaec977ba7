// The recipe, with two plans, and a second copy of it on a provider that is down.
import { MockLanguageModelV4 } from 'ai/test';
import express from 'express';
import { model } from '../../../examples/demo-model.js';
import { chatWithQuota } from '../../../examples/token-quota.js';

const plans = { free: 1040, pro: 100_000 };
const down = new MockLanguageModelV4({ doStream: () => Promise.reject(new Error('Overloaded')) });
const tokensOfPlan = (user) => plans[user.split('-')[0]];

express()
  .use((req, _res, next) => {
    req.user = { id: req.get('x-test-login') };
    next();
  })
  .use('/api', chatWithQuota(model, tokensOfPlan))
  .use('/down', chatWithQuota(down, tokensOfPlan))
  .listen(Number(process.env.PORT), '127.0.0.1');
